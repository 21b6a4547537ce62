//! Compiles a kernel, runs it as a CUDA graph, and times it.

use anyhow::Result;
use truexec_cuda::{
    Arguments, DeviceBuffer, Event, Function, Geometry, Gpu, GraphBuilder, Nvrtc, Stream, Target,
};

const SOURCE: &str = r#"extern "C" __global__ void twice(unsigned char* x) { x[threadIdx.x] *= 2; }"#;

fn main() -> Result<()> {
    let gpu = Gpu::open(0)?;
    let compiled = Nvrtc::get()?.compile(SOURCE, Target::Cubin(gpu.properties().architecture))?;
    // SAFETY: the image is as NVRTC made it.
    let twice = unsafe { Function::load(&gpu, &compiled.image, "twice") }?;

    let (stream, buffer) = (Stream::new(&gpu)?, DeviceBuffer::new(&gpu, 4)?);
    stream.write(&buffer, 0, &[1, 2, 3, 4])?;
    let mut arguments = Arguments::default();
    arguments.push(buffer.address().to_le_bytes());
    let mut builder = GraphBuilder::new(&gpu)?;
    // SAFETY: the kernel takes one pointer.
    unsafe { builder.add(&twice, Geometry::new(1, 4), &arguments, &[]) }?;
    let graph = builder.finish()?;

    let (start, end) = (Event::new(&gpu)?, Event::new(&gpu)?);
    stream.record(&start)?;
    // SAFETY: four threads touch the buffer's four bytes, and the buffer and the kernel outlive the run.
    unsafe { stream.replay(&graph) }?;
    stream.record(&end)?;
    println!("{:?} in {:.4} ms", stream.read(&buffer, 0, 4)?, end.since(&start)?);
    Ok(())
}
