//! The header's element types are those that the library takes.

#[test]
fn the_types_have_the_numbers_of_onnx() {
    for (code, dtype) in (0..64).filter_map(|code| Some((code, truexec_onnx::dtype_from_code(code)?))) {
        let line = format!("TRUEXEC_DTYPE_{} = {code},", dtype.name().to_uppercase());
        assert!(include_str!("../include/truexec.h").contains(&line), "{line}");
    }
}
