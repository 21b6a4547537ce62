//! How a server might answer for each kind of error: `cargo run -p truexec-error --example http_status`.

use truexec_error::ErrorKind;

fn status(error: &anyhow::Error) -> u16 {
    match ErrorKind::of(error) {
        ErrorKind::BadInput => 400,
        ErrorKind::OutOfMemory | ErrorKind::DeviceUnavailable | ErrorKind::DeviceLost => 503,
        _ => 500,
    }
}

fn main() {
    let error = anyhow::Error::new(ErrorKind::BadInput.error("no data was given for the input `x`"));
    println!("{}: {error:#}", status(&error));
}
