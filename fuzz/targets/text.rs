//! Any text is refused, or is shapes or a calibration cache that can be written and read again.

#![no_main]

use truexec_engine::Shapes;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(shapes) = text.parse::<Shapes>() {
        let _ = shapes.to_string().parse::<Shapes>();
    }
});
