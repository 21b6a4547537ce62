//! Any text is refused, or is shapes or a calibration cache.

#![no_main]

use truexec_engine::Shapes;
use truexec_quant::Cache;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(shapes) = text.parse::<Shapes>() {
        let _ = shapes.to_string().parse::<Shapes>();
    }
    if let Ok(cache) = text.parse::<Cache>() {
        cache.to_string().parse::<Cache>().expect("it is read again");
    }
});
