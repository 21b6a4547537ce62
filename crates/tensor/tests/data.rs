//! The forms that data takes on a command line.

use anyhow::Result;
use std::fs;
use tempfile::TempDir;
use truexec_tensor::{DType, DataReader, Tensor, Wanted, write_npy, write_npz};

fn reader(names: &[&str]) -> DataReader {
    DataReader::new(names.iter().map(|name| Wanted::new(*name, DType::I64, Some(vec![Some(2)]))))
}

fn pair(first: i64) -> Tensor {
    Tensor::new([2], vec![first, first + 1]).unwrap()
}

fn path(folder: &TempDir, name: &str) -> String {
    folder.path().join(name).to_string_lossy().into_owned()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, cause: &str) {
    let message = format!("{:#}", outcome.unwrap_err());
    assert!(message.contains(cause), "{message}");
}

#[test]
fn every_form_binds_by_name() -> Result<()> {
    let folder = TempDir::new()?;
    let [archive, odd, plain, raw] =
        ["z.npz", "a:1,b", "in.npy", "in_0_x.bin"].map(|name| path(&folder, name));
    write_npz(&archive, [("in:0/x", &pair(3)), ("in", &pair(1))])?;
    write_npy(&odd, &pair(1))?;
    write_npy(&plain, &pair(1).cast(DType::F64))?;
    fs::write(&raw, pair(3).bytes())?;
    let bindings = [format!("in:0/x:{raw},in:{odd}"), format!("in:{odd},'in:0/x':{archive}")];
    for source in [archive, path(&folder, "")].iter().chain(&bindings) {
        let expected = [("in".to_owned(), pair(1)), ("in:0/x".to_owned(), pair(3))];
        assert_eq!(reader(&["in", "in:0/x"]).read(source)?.tensors, expected, "{source}");
    }
    Ok(())
}

#[test]
fn unknown_arrays_are_errors_only_while_a_tensor_is_missing() -> Result<()> {
    let folder = TempDir::new()?;
    let archive = path(&folder, "z.npz");
    write_npz(&archive, [("a", &pair(1)), ("labels", &pair(3))])?;
    assert_eq!(reader(&["a"]).read(&archive)?.notes, ["the model has no use for `labels`"]);
    assert_fails(reader(&["a", "b"]).read(&archive), "nothing named `labels`; name the arrays `a`, `b`");
    Ok(())
}

#[test]
fn mistakes_name_their_cause() -> Result<()> {
    let folder = TempDir::new()?;
    let (half, array) = (path(&folder, "half.bin"), path(&folder, "array.npy"));
    fs::write(&half, pair(1).cast(DType::I32).bytes())?;
    write_npy(&array, &Tensor::new([2], vec![1.0f32, 2.5])?)?;
    assert_fails(reader(&["a"]).read(&half), "takes 16, but the file has 8; that is off by a factor of 2");
    assert_fails(reader(&["a"]).read(&array), "holds 2.5, which int64 cannot");
    assert_fails(reader(&["a", "b"]).read(&array), "a:FILE,b:FILE");
    assert_fails(reader(&["a"]).read(&format!("x:{array}")), "none of the model's names: `a`");
    assert_fails(reader(&["a"]).read(&format!("a:{array},a:{array}")), "given twice");
    assert_fails(reader(&["a"]).read("missing.npz"), "missing.npz does not exist");
    assert_fails(reader(&["a"]).read(&path(&folder, "")), "no NAME.npy file for any of `a`");
    Ok(())
}

#[test]
fn raw_bytes_settle_one_free_size() -> Result<()> {
    let folder = TempDir::new()?;
    let raw = path(&folder, "raw");
    fs::write(&raw, [0; 24])?;
    let read = |shape| DataReader::new([Wanted::new("x", DType::F32, Some(shape))]).read(&raw);
    assert_eq!(read(vec![None, Some(3)])?.tensors[0].1.shape(), [2, 3]);
    assert_fails(read(vec![None, None]), "give the option shapes");
    Ok(())
}

#[test]
fn floats_round_but_do_not_overflow() -> Result<()> {
    let doubles = Tensor::new([3], vec![0.1, f64::NEG_INFINITY, 1e5])?;
    assert_eq!(doubles.convert(DType::F32)?, Tensor::new([3], vec![0.1, f32::NEG_INFINITY, 1e5])?);
    assert_fails(doubles.convert(DType::F16), "holds 100000.0");
    assert_fails(pair(1 << 24).convert(DType::F32), "holds 16777217");
    assert_fails(pair(1).convert(DType::Bool), "holds 2");
    Ok(())
}

#[test]
fn a_folder_of_samples_is_split_into_parts() -> Result<()> {
    let folder = TempDir::new()?;
    assert_fails(reader(&["a"]).parts(&path(&folder, "")), "holds no samples");
    for name in ["2.npy", "1.npy", "._1.npy", "README.md"] {
        write_npy(path(&folder, name), &pair(1))?;
    }
    assert_eq!(reader(&["a"]).parts(&path(&folder, ""))?, [path(&folder, "1.npy"), path(&folder, "2.npy")]);
    Ok(())
}
