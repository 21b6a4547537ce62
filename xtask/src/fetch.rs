//! Downloads models from Hugging Face, or from the mirror that `HF_ENDPOINT` names.
//!
//! A file appears under `target/models` only once it is whole and has the expected checksum.

use crate::process::in_target;
use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ring::digest::{SHA256, digest};
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, fs, thread};
use ureq::tls::{RootCerts, TlsConfig};

const ATTEMPTS: u32 = 4;

/// The models that the demo and the tests use.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Download {
    /// Xenova/all-MiniLM-L6-v2, a sentence encoder (90 MB)
    Minilm,
    /// The same, dynamically quantized by ONNX Runtime (23 MB)
    MinilmQuantized,
}

/// The hub never answered, as opposed to answering with something wrong.
#[derive(Debug)]
struct Offline;

impl fmt::Display for Offline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the server cannot be reached; check the network, or set HF_ENDPOINT to a mirror")
    }
}

impl Download {
    /// The model's path, after downloading it unless an intact copy is there.
    pub fn fetch(self) -> Result<PathBuf> {
        let (name, remote, sha256) = match self {
            Self::Minilm => (
                "minilm.onnx",
                "Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx",
                "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
            ),
            Self::MinilmQuantized => (
                "minilm-quantized.onnx",
                "Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model_quantized.onnx",
                "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
            ),
        };
        let endpoint = env::var("HF_ENDPOINT").ok().filter(|endpoint| !endpoint.is_empty());
        let endpoint = endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/');
        let folder = in_target("models");
        fs::create_dir_all(&folder)?;
        download(&format!("{endpoint}/{remote}"), sha256, &folder.join(name), Duration::from_millis(500))?;
        Ok(folder.join(name))
    }

    /// As [`Download::fetch`], but without a network it says so and gives `None`.
    pub fn fetch_if_online(self) -> Result<Option<PathBuf>> {
        match self.fetch() {
            Err(error) if error.is::<Offline>() => {
                eprintln!("note: {error:#}");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

fn download(url: &str, sha256: &str, path: &Path, first_pause: Duration) -> Result<()> {
    if fs::read(path).is_ok_and(|bytes| checksum(&bytes) == sha256) {
        return Ok(());
    }
    let mut attempt = 1;
    let bytes = loop {
        match get(url, sha256) {
            Ok(bytes) => break bytes,
            Err(error) if attempt < ATTEMPTS && is_transient(&error) => {
                eprintln!("attempt {attempt} of {ATTEMPTS} failed: {}", error.root_cause());
                thread::sleep(first_pause * attempt * attempt);
                attempt += 1;
            }
            Err(error) => return Err(error.context(format!("cannot download {url}"))),
        }
    };
    truexec_tensor::write_atomically(path, |file| Ok(file.write_all(&bytes)?))
}

fn is_transient(error: &anyhow::Error) -> bool {
    !matches!(error.downcast_ref(), Some(ureq::Error::StatusCode(400..=407 | 409..=428)))
}

#[allow(deprecated, reason = "ring builds far faster than aws-lc, and the files are public and checksummed")]
fn get(url: &str, sha256: &str) -> Result<Vec<u8>> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let request = ureq::get(url)
        .config()
        .tls_config(tls.build())
        .timeout_connect(Some(Duration::from_secs(10)))
        .timeout_recv_response(Some(Duration::from_secs(120)))
        .timeout_recv_body(Some(Duration::from_secs(1800)));
    let response = request.build().call().map_err(|error| match &error {
        ureq::Error::StatusCode(_) => anyhow::Error::new(error),
        // A certificate that is refused arrives as invalid data: the server did answer.
        ureq::Error::Io(cause) if cause.kind() == ErrorKind::InvalidData => anyhow::Error::new(error),
        _ => anyhow::Error::new(error).context(Offline),
    })?;
    eprintln!("downloading {url}");
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let progress = ProgressBar::new(response.body().content_length().unwrap_or(0)).with_style(style);
    let mut bytes = Vec::new();
    let outcome = progress.wrap_read(response.into_body().into_reader()).read_to_end(&mut bytes);
    progress.finish_and_clear();
    outcome.context("the transfer broke off")?;
    let found = checksum(&bytes);
    ensure!(
        found == sha256,
        "its SHA-256 is {found} and should be {sha256}; it is damaged or has been replaced"
    );
    Ok(bytes)
}

fn checksum(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    /// Downloads "model" from a local server that gives these answers in turn, and no more.
    fn download_from(answers: &'static [(u16, &str)], path: &Path) -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://{}/model", listener.local_addr()?);
        let server = thread::spawn(move || {
            for (status, body) in answers {
                let (stream, _) = listener.accept()?;
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                write!(
                    &stream,
                    "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: 5\r\n\r\n{body}"
                )?;
            }
            anyhow::Ok(())
        });
        let outcome = download(&url, &checksum(b"model"), path, Duration::ZERO);
        server.join().unwrap().and(outcome)
    }

    #[test]
    fn failures_are_retried_and_an_intact_copy_is_kept() -> Result<()> {
        let path = tempfile::NamedTempFile::new()?.into_temp_path();
        download_from(&[(503, "later"), (200, "mod"), (200, "modem"), (200, "model")], &path)?;
        assert_eq!(fs::read(&path)?, b"model");
        download_from(&[], &path)
    }

    #[test]
    fn a_wrong_answer_is_not_taken_for_a_missing_network() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model");
        for (answers, cause) in [(&[(200, "modem"); 4][..], "SHA-256"), (&[(404, "where")], "404")] {
            let error = download_from(answers, &path).unwrap_err();
            assert!(format!("{error:#}").contains(cause) && !error.is::<Offline>(), "{error:#}");
            assert!(!path.exists());
        }
        Ok(())
    }
}
