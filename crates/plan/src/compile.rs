//! The planner's steps, in order.

use crate::layout::{Arrangement, Layout};
use crate::limits::{check_concatenations, check_extents};
use crate::live::{Extents, forget_late_extents};
use crate::lower::Lowering;
use crate::merge::merge_small;
use crate::operands::Operands;
use crate::precision::Precisions;
use crate::rewrite::{Rewritten, rewrite};
use crate::schedule::schedule;
use crate::sites::Sites;
use crate::storage::{Storage, feeds_a_gemm};
use crate::{
    Action, BufferId, Kernel, Options, Place, Plan, Port, Program, Register, arena, gemv, passes, state,
};
use anyhow::Result;
use itertools::Itertools;
use std::collections::{HashMap, HashSet};
use truexec_ir::{Constant, Graph, Op, ScalarOp, Value};
use truexec_tensor::DType;

/// Turns a graph into kernels and buffers.
pub fn compile(graph: &Graph, options: &Options) -> Result<Plan> {
    check_concatenations(graph)?;
    let divides_exactly = Precisions::new(graph, options).needs_exact_division();
    let Rewritten { graph, model_flops, near_misses } = &rewrite(graph, options, divides_exactly)?;
    let precisions = &Precisions::new(graph, options);
    let storage = &Storage::choose(precisions);
    let sites = &Sites::find(graph);

    let mut layout = Layout::new(graph, options);
    let commits = state::place(&mut layout, options);
    place_concatenations(&mut layout, sites, &storage.types);
    let mut operands = Operands { layout: &mut layout, sites, storage: &storage.types, precisions };
    let anchors = graph.values().filter(|&value| sites.get(value).is_some_and(|site| site.anchor == value));
    let problems = &anchors.map(|anchor| (anchor, operands.problem(anchor))).collect();
    let extents = &Extents::place(&mut layout);
    let schedule = &schedule(&mut layout, sites, storage, problems);

    let lowering = Lowering { layout: &layout, sites, schedule, precisions, problems, extents, model_flops };
    let [mut setup, mut kernels] = [false, true].map(|is_runtime| {
        let scheduled = schedule.kernels.iter().filter(|(id, _)| id.is_runtime == is_runtime);
        scheduled.map(|(&id, roots)| lowering.kernel(id, roots)).collect_vec()
    });
    kernels = gemv::fuse(kernels);
    kernels.extend(commits.iter().map(|commit| commit.kernel(&layout)));
    forget_late_extents(&mut kernels);
    // The first time leaves less to merge, and the second drops what is then handed on in registers.
    drop_unread(&mut kernels, &mut HashSet::new(), &layout);
    let (mut kernels, mut read) = (merge_small(kernels, &layout.buffers, options), HashSet::new());
    drop_unread(&mut kernels, &mut read, &layout);
    drop_unread(&mut setup, &mut read, &layout);
    kernels.iter().try_for_each(check_extents)?;
    let mut buffers = layout.buffers.clone();
    let kernels = kernels.into_iter().flat_map(|kernel| passes::split(kernel, options, &mut buffers));
    let kernels = kernels.flat_map(with_few_stores).collect();
    let ports = |named: &[(String, Value)], are_states: bool| {
        let port = |(name, value): &(String, Value)| Port {
            name: name.clone(),
            dtype: options.states.get(name).copied().unwrap_or(graph[*value].dtype),
            shape: graph[*value].shape.clone(),
        };
        named.iter().filter(|(name, _)| options.states.contains_key(name) == are_states).map(port).collect()
    };
    let mut plan = Plan {
        inputs: ports(&graph.inputs, false),
        outputs: ports(&graph.outputs, false),
        states: ports(&graph.inputs, true),
        buffers,
        setup,
        kernels,
        arena_bytes: 0,
        narrowed: Vec::new(),
        is_approximate: options.is_narrow(),
        divides_exactly,
        near_misses: near_misses.clone(),
    };
    plan.narrowed = narrowed_weights(&plan, &layout);
    arena::pack(&mut plan);
    Ok(plan)
}

/// Concatenations are placed before anything else, so that their parts are only ever written in place.
fn place_concatenations(layout: &mut Layout, sites: &Sites, storage: &[DType]) {
    let graph = layout.graph;
    let is_operand = feeds_a_gemm(graph);
    for value in graph.values().rev() {
        if matches!(graph[value].op, Op::Concat(_))
            && !graph[value].is_constant
            && layout.stores[value.0].is_empty()
        {
            let arrangement = if is_operand[value.0] { Arrangement::Aligned } else { Arrangement::Dense };
            layout.allocate(value, storage[value.0], arrangement(sites.innermost[value.0]));
        }
    }
}

/// Removes the stores that nothing reads, and the kernels that are left without any. `read` has what later
/// kernels read, and gains what these do.
fn drop_unread(kernels: &mut Vec<Kernel>, read: &mut HashSet<BufferId>, layout: &Layout) {
    for kernel in kernels.iter_mut().rev() {
        let is_needed = |buffer: &BufferId| {
            read.contains(buffer)
                || matches!(layout.buffers[buffer.0].place, Place::Output(_) | Place::State(_))
        };
        if let Some(program) = kernel.work.epilogue_mut() {
            program.retain(|_, instruction| matches!(&instruction.action, Action::Store(buffer, ..) if is_needed(buffer)));
        }
        kernel.bytes = kernel.work.bytes(&layout.buffers);
        if !kernel.writes().is_empty() {
            read.extend(kernel.reads());
        }
    }
    kernels.retain(|kernel| !kernel.writes().is_empty());
}

/// Each store takes an address, and a GPU bounds a kernel's parameters. So a kernel that writes a tensor to
/// very many places runs several times, for a share of them each.
fn with_few_stores(kernel: Kernel) -> Vec<Kernel> {
    const MAX_STORES: usize = 256;
    let instructions = kernel.work.epilogue().into_iter().flat_map(|program| &program.instructions);
    let stores = instructions.positions(|step| matches!(step.action, Action::Store(..))).collect_vec();
    if stores.len() <= MAX_STORES {
        return vec![kernel];
    }
    let part = |(number, share): (usize, &[usize])| {
        let (flops, bytes) = (if number == 0 { kernel.flops } else { 0 }, kernel.bytes / stores.len() as u64);
        let mut part = Kernel { flops, bytes: bytes * share.len() as u64, ..kernel.clone() };
        if let Some(program) = part.work.epilogue_mut() {
            program.retain(|register, _| share.binary_search(&register.0).is_ok());
        }
        part
    };
    stores.chunks(MAX_STORES).enumerate().map(part).collect()
}

/// The weights of which only a rounded copy is ever used.
fn narrowed_weights(plan: &Plan, layout: &Layout) -> Vec<(String, DType)> {
    let mut uses: HashMap<BufferId, HashSet<Option<DType>>> = HashMap::new();
    for kernel in plan.setup.iter().chain(&plan.kernels) {
        kernel
            .work
            .operands()
            .into_iter()
            .for_each(|buffer| _ = uses.entry(buffer).or_default().insert(None));
        for program in kernel.work.programs() {
            for (register, instruction) in program.iter() {
                if let Action::Load(buffer, _) = instruction.action {
                    uses.entry(buffer).or_default().extend(stored_types(program, register));
                }
            }
        }
    }
    let narrowed = |value: Value| {
        let Op::Const(Constant { name: Some(name), tensor }) = &layout.graph[value].op else { return None };
        let types = uses.get(&layout.given[value.0].as_ref()?.buffer)?;
        let dtype = (*types.iter().next()?)?;
        (types.len() == 1 && dtype.size() < tensor.dtype().size()).then(|| (name.to_string(), dtype))
    };
    layout.graph.values().filter_map(narrowed).collect()
}

/// For each use of `register`, the type that it is stored in or rounded to at once, or `None`.
fn stored_types(program: &Program, register: Register) -> Vec<Option<DType>> {
    let users = program.iter().filter(|(_, user)| user.action.operands().contains(&register));
    let types = users.flat_map(|(result, user)| match user.action {
        Action::Store(..) => vec![Some(user.dtype)],
        Action::Apply(ScalarOp::Cast, _) if matches!(user.dtype, DType::F16 | DType::Bf16) => {
            vec![Some(user.dtype)]
        }
        Action::Apply(ScalarOp::Select, _) => stored_types(program, result),
        _ => vec![None],
    });
    types.collect()
}
