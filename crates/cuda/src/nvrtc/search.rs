//! Where NVRTC may be. What a user installs or names comes before what the system has, so that doing so helps.

use super::MIN_VERSION;
use std::path::{Path, PathBuf};

/// Names the only folder to look in.
pub const FOLDER_VARIABLE: &str = "TRUEXEC_NVRTC";

pub fn named_folder() -> Option<PathBuf> {
    std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// The libraries to try, in order, up to this major release. A bare name is for the system's loader to find.
pub fn candidates(max_major: u32) -> Vec<PathBuf> {
    let majors = || (MIN_VERSION.0..=max_major).rev();
    let lib_folders = |root: PathBuf| ["lib", "lib64"].map(|name| root.join(name));
    let folders = match named_folder() {
        Some(folder) => vec![folder],
        None => {
            let toolkits = paths_in(&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]);
            let chosen = wheels(max_major).into_iter().chain(toolkits).flat_map(lib_folders);
            chosen.chain([PathBuf::new()]).chain(lib_folders("/usr/local/cuda".into())).collect()
        }
    };
    let libraries =
        folders.iter().flat_map(|folder| majors().map(|major| folder.join(format!("libnvrtc.so.{major}"))));
    libraries.filter(|library| folder_of(library).is_none() || library.exists()).collect()
}

/// `None` for a bare name.
pub fn folder_of(library: &Path) -> Option<&Path> {
    library.parent().filter(|folder| !folder.as_os_str().is_empty())
}

/// Where pip would have put NVRTC, in each Python environment that is in sight.
fn wheels(max_major: u32) -> Vec<PathBuf> {
    let mut prefixes = paths_in(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    // A virtual environment's Python is a link, which only the name that it was started by does not follow.
    let programs = [std::env::args_os().next().map(PathBuf::from), std::env::current_exe().ok()];
    prefixes.extend(programs.iter().flatten().filter_map(|program| Some(program.parent()?.parent()?.into())));
    let path = std::env::var_os("PATH").unwrap_or_default();
    prefixes.extend(std::env::split_paths(&path).filter_map(|folder| Some(folder.parent()?.into())));
    prefixes.extend(std::env::home_dir().map(|home| home.join(".local")));

    let entries = prefixes.iter().filter_map(|prefix| prefix.join("lib").read_dir().ok()).flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let packages = pythons.flat_map(|python| {
        ["site-packages", "dist-packages"].map(|name| python.path().join(name).join("nvidia"))
    });
    let names: Vec<_> =
        (13..=max_major).rev().map(|major| format!("cu{major}")).chain(["cuda_nvrtc".into()]).collect();
    packages.flat_map(|folder| names.iter().map(move |name| folder.join(name))).collect()
}

fn paths_in(variables: &[&str]) -> Vec<PathBuf> {
    variables.iter().filter_map(std::env::var_os).map(PathBuf::from).collect()
}
