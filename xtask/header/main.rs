//! Prints the C API's header. It runs in the folder of that crate.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate()?.write(std::io::stdout());
    Ok(())
}
