//! Compiles a kernel, runs it as a CUDA graph, and times it.

use anyhow::Result;
use truexec_cuda::{Arguments, DeviceBuffer, Event, Function, Geometry, Gpu, Nvrtc, Stream, Target};

const SOURCE: &str = r#"extern "C" __global__ void twice(unsigned char* x) { x[threadIdx.x] *= 2; }"#;

fn main() -> Result<()> {
    let gpu = Gpu::open(0)?;
    let compiled = Nvrtc::get()?.compile(SOURCE, Target::Cubin(gpu.properties().architecture))?;
    let twice = Function::load(&gpu, &compiled.image, "twice")?;

    let (stream, buffer) = (Stream::new(&gpu)?, DeviceBuffer::new(&gpu, 4)?);
    stream.write(&buffer, 0, &[1, 2, 3, 4])?;
    let mut arguments = Arguments::default();
    arguments.push(buffer.address().to_le_bytes());
    // SAFETY: the kernel takes one pointer, and its four threads touch the buffer's four bytes.
    let graph = stream.capture(|| unsafe { twice.launch(&stream, Geometry::new(1, 4), &arguments) })?;

    let (start, end) = (Event::new(&gpu)?, Event::new(&gpu)?);
    stream.record(&start)?;
    // SAFETY: the buffer outlives the run.
    unsafe { stream.replay(&graph) }?;
    stream.record(&end)?;
    println!("{:?} in {:.4} ms", stream.read(&buffer, 0, 4)?, end.since(&start)?);
    Ok(())
}
