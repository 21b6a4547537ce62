//! TensorRT's calibration cache, as it is written and as people keep it.

use anyhow::Result;
use truexec_quant::Cache;

const FIXTURE: &str = include_str!("fixtures/format-1.cache");

#[test]
fn the_first_format_is_read_and_written() -> Result<()> {
    let cache: Cache = FIXTURE.parse()?;
    let scales = ["x", "/block/Relu_output_0", "onnx::Conv_7", "(Unnamed Layer* 3) [Shuffle]_output"];
    assert_eq!(scales.map(|name| cache.scales[name]), [1.0 / 127.0, 0.03125, 0.125, 0.0]);
    let sorted = |text: &str| text.lines().map(String::from).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(sorted(&cache.to_string()), sorted(FIXTURE));
    Ok(())
}

#[test]
fn line_ends_and_encodings_make_no_difference() -> Result<()> {
    let marked = format!("\u{feff}{}\r\n \r\n", FIXTURE.replace('\n', " \r\n"));
    let forms = [
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        FIXTURE.replace('\n', "\r").replace("3c01", "3C01").trim_end().into(),
    ];
    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    for bytes in forms {
        std::fs::write(&file, bytes)?;
        assert!(Cache::is_cache(&file));
        assert_eq!(Cache::load(&file)?, FIXTURE.parse()?);
    }
    Ok(())
}

#[test]
fn damage_is_named_by_its_line() {
    for (entries, message) in [
        ("", "holds no scales"),
        ("x 3c010204", "line 2 is not like"),
        ("\nx: 0.0078", "line 3 is not like"),
        ("x: 3c01", "line 2 gives `x` the scale"),
        ("x: 7fc00000", "the scale NaN"),
        ("x: bc010204", "the scale -"),
        ("x: 3c010204\nx: 3d000000", "line 3 gives `x` a second scale"),
    ] {
        let error = format!("TRT-100300-MinMaxCalibration\n{entries}").parse::<Cache>().unwrap_err();
        assert!(error.to_string().contains(message), "{entries}: {error}");
    }
}
