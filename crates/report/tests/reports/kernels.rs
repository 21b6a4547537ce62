//! Findings about where the time goes, which need no profile to have been asked for.

use expect_test::expect;
use truexec_report::Precision::Fp16;
use truexec_report::{Report, Roofline};

use crate::simulated::{changed, codes, steady, told, with_plan};

/// A run of GEMMs, given by their node, GFLOP and time, on a GPU of 500 TFLOP/s and 2.5 TB/s.
fn quickly_profiled(kernels: &[(&str, u64, f64)], change: impl FnOnce(&mut Report)) -> Report {
    let kernels: Vec<_> = kernels.iter().map(|&(node, gigaflops, ms)| (node, Fp16, gigaflops, ms)).collect();
    let mut roofline = Roofline::default();
    (roofline.bytes_per_second, roofline.flops_per_second) = (2.5e12, [(Fp16, 5e14)].into());
    changed(with_plan(steady(kernels.iter().map(|kernel| kernel.3).sum()), None, &kernels), |report| {
        report.quick_profile = report.profile.take();
        report.quick_profile.as_mut().unwrap().roofline = Some(roofline);
        change(report);
    })
}

#[test]
fn a_kernel_far_below_its_roofline_is_named_if_it_matters() {
    let slow = quickly_profiled(&[("qkv", 100, 0.3), ("odd", 1, 100.0)], |_| {});
    expect![[r#"
        slow-kernel: 99.7% of the time goes to 1 kernel far below the GPU's limits.
          odd takes 100 ms, at 0.020% of its roofline.
    "#]]
    .assert_eq(&told(&slow.findings));
    assert_eq!(codes(&quickly_profiled(&[("qkv", 5000, 15.0), ("odd", 1, 1.0)], |_| {}).findings), []);
}

#[test]
fn kernels_that_are_bound_by_their_launch_are_not_slow() {
    let tiny = quickly_profiled(&[("small", 0, 0.008); 50], |report| {
        report.plan.as_mut().unwrap().kernels.iter_mut().for_each(|kernel| kernel.bytes = 4096);
    });
    assert_eq!(codes(&tiny.findings), []);
}

#[test]
fn a_host_segment_is_named_if_it_matters() {
    let with_segment = |ms: f64| {
        quickly_profiled(&[("backbone", 300, 1.0), ("nms", 100, ms)], |report| {
            report.plan.as_mut().unwrap().kernels[1].tactic = "host".into();
        })
    };
    expect![[r#"
        host-segment: 90% of the time goes to a part of the model that runs on the CPU.
          Shapes depend on the data from nms on. That segment of 1 node takes 9.00 of 10.0 ms, and does 100 GFLOP, 25% of all.
    "#]].assert_eq(&told(&with_segment(9.0).findings));
    assert_eq!(codes(&with_segment(0.05).findings), []);
}
