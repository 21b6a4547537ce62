//! Checks a tactic against the plain kernel, on the GPU and on the same inputs.

use crate::kernel::{Kernel, Placement};
use crate::library::Library;
use crate::workspace::Addresses;
use anyhow::Result;
use itertools::Itertools;
use truexec_cuda::{Arguments, DeviceBuffer, Geometry, Stream};
use truexec_plan::BufferId;
use truexec_tensor::DType;

/// The text of the kernel that compares buffers of `dtype`.
pub fn comparison_source(dtype: DType) -> String {
    let (prelude, element) = (truexec_codegen::prelude(), truexec_codegen::storage_type(dtype));
    format!("{prelude}typedef {element} Element;\n{}", include_str!("compare.cu"))
}

/// How a buffer differs from its reference, as `compare.cu` sums it up.
#[derive(Clone, Copy, Default)]
struct Totals {
    error_squares: f64,
    reference_squares: f64,
    max_error: f64,
    max_reference: f64,
    not_finite: f64,
}

/// What the plain kernel wrote.
pub struct Reference<'a> {
    library: &'a Library<'a>,
    stream: &'a Stream,
    addresses: &'a Addresses<'a>,
    position: usize,
    written: Vec<(BufferId, DeviceBuffer)>,
}

impl<'a> Reference<'a> {
    pub fn new(
        library: &'a Library,
        stream: &'a Stream,
        addresses: &'a Addresses,
        position: usize,
        plain: &Kernel,
    ) -> Result<Self> {
        let mut reference = Self { library, stream, addresses, position, written: Vec::new() };
        reference.written = reference.run(plain)?;
        Ok(reference)
    }

    /// How `kernel` is wrong, if it is.
    pub fn fault_of(&self, kernel: &Kernel) -> Result<Option<String>> {
        for ((id, wanted), (_, got)) in self.written.iter().zip(self.run(kernel)?) {
            let dtype = self.addresses.plan[*id].dtype;
            if let Some(fault) = judge(dtype, self.compare(dtype, wanted, &got)?) {
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    /// Runs a kernel into zeroed buffers of its own, so that a missing store shows and no input is harmed.
    fn run(&self, kernel: &Kernel) -> Result<Vec<(BufferId, DeviceBuffer)>> {
        let (plan, gpu) = (self.addresses.plan, &self.library.device.gpu);
        let writes = plan.kernels[self.position].writes().into_iter();
        let written: Vec<_> =
            writes.map(|id| anyhow::Ok((id, self.zeros(plan[id].bytes())?))).try_collect()?;
        let diverted = &written.iter().map(|(id, buffer)| (*id, buffer.address())).collect_vec();
        let bound = kernel.bind(
            gpu,
            self.addresses,
            Placement { position: self.position, next_weights: None, diverted },
        )?;
        // SAFETY: the addresses are borrowed, and the new buffers live until the stream is idle.
        unsafe { bound.launch(self.stream, false) }?;
        self.stream.synchronize().map(|()| written)
    }

    fn zeros(&self, bytes: usize) -> Result<DeviceBuffer> {
        let buffer = DeviceBuffer::new(&self.library.device.gpu, bytes)?;
        self.stream.fill(&buffer, 0, bytes, 0).map(|()| buffer)
    }

    fn compare(&self, dtype: DType, wanted: &DeviceBuffer, got: &DeviceBuffer) -> Result<Totals> {
        let (module, totals) =
            (self.library.get(&comparison_source(dtype))?, self.zeros(size_of::<Totals>())?);
        let (count, mut arguments) = (wanted.bytes() / dtype.size(), Arguments::default());
        arguments.push(
            [wanted.address(), got.address(), count as u64, totals.address()].map(u64::to_le_bytes).concat(),
        );
        let geometry = Geometry::new(count.div_ceil(1 << 14).clamp(1, 256), 256);
        // SAFETY: the arguments are those of `compare.cu`, and `read` waits for the kernel.
        unsafe { module.function.launch(self.stream, geometry, &arguments) }?;
        let bytes = self.stream.read(&totals, 0, totals.bytes())?;
        let [error_squares, reference_squares, max_error, max_reference, not_finite] =
            std::array::from_fn(|total| f64::from_le_bytes(bytes.as_chunks().0[total]));
        Ok(Totals { error_squares, reference_squares, max_error, max_reference, not_finite })
    }
}

/// Sums in another order may flip a rounding, and so move any element by one step of its type.
fn judge(dtype: DType, totals: Totals) -> Option<String> {
    let Totals { error_squares, reference_squares, max_error, max_reference, not_finite } = totals;
    let (overall, anywhere) = match dtype {
        DType::F8E4M3 | DType::F8E5M2 => (0.04, 0.26 * max_reference),
        DType::I8 | DType::U8 => (0.04, 2.0),
        _ if dtype.is_float() => (0.01, 0.03 * max_reference),
        // A comparison or an index may turn on the last bit of a sum.
        _ => (0.1, f64::INFINITY),
    };
    let relative = truexec_tensor::Difference { error_squares, reference_squares }.relative_error();
    if not_finite > 0.0 {
        Some(format!("{not_finite} of its results are not finite"))
    } else {
        (relative > overall || max_error > anywhere)
            .then(|| format!("its results are off by {relative:.2e} overall, and one by {max_error:.2e}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_element_is_not_lost_among_many_right_ones() {
        let exact = Totals { reference_squares: 1e6, max_reference: 5.0, ..Totals::default() };
        assert_eq!(judge(DType::F16, Totals { error_squares: 1e-2, max_error: 4e-3, ..exact }), None);
        assert_eq!(judge(DType::F16, Totals::default()), None);
        assert!(judge(DType::F16, Totals { error_squares: 1.0, max_error: 1.0, ..exact }).is_some());
        assert!(judge(DType::F16, Totals { not_finite: 1.0, ..exact }).is_some());
    }
}
