//! Sets the linker's flags for the shared library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtruexec.so");
        // Triton and ONNX Runtime close the library, and its pool of threads outlives that.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
