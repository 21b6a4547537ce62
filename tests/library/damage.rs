//! Seeded damage to what our own readers read. Each must give a result or an error, and never panic.

use crate::{doubled, doubler, ids};
use anyhow::{Result, ensure};
use truexec_engine::{DType, Device, Engine, Shapes, Tensor};
use truexec_tensor::{read_npy, read_npz, write_npy, write_npz};

fn damaged(good: &[u8], within: std::ops::Range<usize>, seed: u64) -> Vec<u8> {
    let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), good.to_vec());
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(within.clone());
        bytes[at] = [rng.u8(..), bytes[at] ^ 1, 0, 0xff, b'9'][rng.usize(..5)];
    }
    bytes.truncate(if rng.u8(..8) == 0 { rng.usize(..good.len()) } else { good.len() });
    bytes
}

pub fn engines(_: &Device) -> Result<()> {
    let (folder, device) = (tempfile::tempdir()?, Device::cpu());
    let path = folder.path().join("engine");
    doubler(&device)?.save(&path)?;
    let good = std::fs::read(&path)?;
    let run = |bytes: &[u8]| {
        std::fs::write(&path, bytes)?;
        Engine::load(&path, &device)?.context()?.run(&ids(3, 4))
    };
    for seed in 0..300 {
        let outputs = run(&damaged(&good, 0..good.len(), seed));
        ensure!(
            outputs.ok().is_none_or(|outputs| outputs == doubled(3, 4)),
            "seed {seed} changed the outputs"
        );
    }
    // With its hash made right again, a damaged header reaches the code behind the check.
    let header = 48..48 + u32::from_le_bytes(good[12..16].try_into()?) as usize;
    let mut refusals = 0;
    for seed in 0..600 {
        let mut bytes = damaged(&good, header.clone(), seed);
        if let Some(hash) = bytes.get(header.clone()).map(blake3::hash) {
            bytes[16..48].copy_from_slice(hash.as_bytes());
        }
        refusals += usize::from(run(&bytes).is_err());
    }
    ensure!((200..600).contains(&refusals), "{refusals} headers were refused");
    Ok(())
}

pub fn arrays_and_shapes(_: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, tensor) = (folder.path().join("array"), Tensor::from_fn(DType::F32, [2, 3], |_| 1.5.into()));
    write_npy(&path, &tensor)?;
    let npy = std::fs::read(&path)?;
    write_npz(&path, [("a", &tensor), ("b", &tensor)])?;
    let npz = std::fs::read(&path)?;
    let text = b"'input:0':1x3x224x224,a,b:scalar,c:0";
    for seed in 0..1500 {
        std::fs::write(&path, damaged(&npy, 0..npy.len(), seed))?;
        ensure!(
            read_npy(&path).ok().is_none_or(|read| read.bytes().len() < npy.len()),
            "seed {seed} invented data"
        );
        std::fs::write(&path, damaged(&npz, 0..npz.len(), seed))?;
        let arrays = read_npz(&path).unwrap_or_default();
        ensure!(arrays.iter().all(|(_, read)| *read == tensor), "seed {seed} passed an archive's checksum");
        if let Ok(shapes) = String::from_utf8_lossy(&damaged(text, 0..text.len(), seed)).parse::<Shapes>() {
            ensure!((1..=4).contains(&shapes.0.len()), "seed {seed} gave {shapes}");
        }
    }
    Ok(())
}
