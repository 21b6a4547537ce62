//! Lists the arrays of an `.npz` file, and writes a copy whose floats are `float16`.
//!
//!     cargo run -p truexec-tensor --example convert -- IN.npz OUT.npz

use anyhow::{Context, Result, bail};
use truexec_tensor::{DType, read_npz, write_npz};

fn main() -> Result<()> {
    let [_, source, target] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give IN.npz and OUT.npz")
    };
    let mut arrays = read_npz(source)?;
    for (name, tensor) in &mut arrays {
        println!("{name}: {tensor:?}");
        if tensor.dtype().is_float() {
            *tensor = tensor.convert(DType::F16).with_context(|| format!("cannot narrow `{name}`"))?;
        }
    }
    write_npz(target, arrays.iter().map(|(name, tensor)| (name.as_str(), tensor)))
}
