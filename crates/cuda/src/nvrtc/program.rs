//! NVRTC's functions, and one compilation.

use crate::symbols::function_table;
use anyhow::{Result, ensure};
use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use std::ffi::{CString, c_char};
use std::ptr::{null, null_mut};

function_table! {
    /// The functions of one `libnvrtc.so`.
    struct Compiler -> nvrtcResult, or else nvrtcResult::NVRTC_ERROR_INTERNAL_ERROR;

    nvrtcVersion(major: *mut i32, minor: *mut i32);
    nvrtcGetNumSupportedArchs(count: *mut i32);
    nvrtcGetSupportedArchs(architectures: *mut i32);
    nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char, header_count: i32,
        headers: *const *const c_char, header_names: *const *const c_char
    );
    nvrtcCompileProgram(program: nvrtcProgram, option_count: i32, options: *const *const c_char);
    nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize);
    nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize);
    nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
    nvrtcGetPTXSize(program: nvrtcProgram, size: *mut usize);
    nvrtcGetPTX(program: nvrtcProgram, ptx: *mut c_char);
    nvrtcDestroyProgram(program: *mut nvrtcProgram);
}

pub fn check(status: nvrtcResult) -> Result<()> {
    ensure!(status == nvrtcResult::NVRTC_SUCCESS, "NVRTC failed with {status:?}");
    Ok(())
}

pub struct Program<'a> {
    compiler: &'a Compiler,
    handle: nvrtcProgram,
}

impl<'a> Program<'a> {
    pub fn new(compiler: &'a Compiler, source: &str) -> Result<Self> {
        let (source, mut handle) = (CString::new(source)?, null_mut());
        // SAFETY: the source is terminated, and NVRTC copies it.
        check(unsafe {
            compiler.nvrtcCreateProgram(&mut handle, source.as_ptr(), null(), 0, null(), null())
        })?;
        Ok(Self { compiler, handle })
    }

    /// If it fails, the log says why.
    pub fn compile(&self, options: &[&str]) -> Result<()> {
        let options = options.iter().copied().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is alive, and each option is terminated.
        check(unsafe {
            self.compiler.nvrtcCompileProgram(self.handle, pointers.len() as i32, pointers.as_ptr())
        })
    }

    pub fn log(&self) -> Result<String> {
        let log = self.fetch(Compiler::nvrtcGetProgramLogSize, Compiler::nvrtcGetProgramLog)?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned())
    }

    pub fn cubin(&self) -> Result<Vec<u8>> {
        self.fetch(Compiler::nvrtcGetCUBINSize, Compiler::nvrtcGetCUBIN)
    }

    pub fn ptx(&self) -> Result<Vec<u8>> {
        self.fetch(Compiler::nvrtcGetPTXSize, Compiler::nvrtcGetPTX)
    }

    fn fetch(
        &self,
        size: unsafe fn(&Compiler, nvrtcProgram, *mut usize) -> nvrtcResult,
        read: unsafe fn(&Compiler, nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is alive, and NVRTC writes one size.
        check(unsafe { size(self.compiler, self.handle, &mut length) })?;
        let mut bytes = vec![0u8; length];
        // SAFETY: the buffer has the size that NVRTC asked for.
        check(unsafe { read(self.compiler, self.handle, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is destroyed once.
        unsafe { self.compiler.nvrtcDestroyProgram(&mut self.handle) };
    }
}
