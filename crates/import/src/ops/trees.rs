//! Ensembles of decision trees. Every sample goes down every tree at once, a level at each step.

use super::classical::{best_label, class_labels, list, samples, transformed};
use crate::call::{Call, check_foldable, missing, size};
use crate::expr::Expr;
use crate::limits::check_steps;
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use std::collections::HashMap;
use truexec_ir::ReduceOp;
use truexec_tensor::DType;

/// Each comparison, with whether it holds for a feature below, at and above the threshold.
const COMPARISONS: [(&str, [bool; 3]); 7] = [
    ("BRANCH_LEQ", [true, true, false]),
    ("BRANCH_LT", [true, false, false]),
    ("BRANCH_GTE", [false, true, true]),
    ("BRANCH_GT", [false, false, true]),
    ("BRANCH_EQ", [false, true, false]),
    ("BRANCH_NEQ", [true, false, true]),
    ("LEAF", [false; 3]),
];

/// The nodes of all trees, by their positions in the attributes.
struct Forest {
    positions: HashMap<(i64, i64), usize>,
    features: Vec<i64>,
    thresholds: Vec<f64>,
    /// Where a feature that is below, at or above the threshold, or NaN, leads. A leaf leads to itself.
    successors: Vec<[usize; 4]>,
    roots: Vec<usize>,
}

fn required(op: Call, name: &'static str) -> Result<Vec<i64>> {
    op.ints(name).with_context(|| missing(name))
}

impl Forest {
    fn of(op: Call) -> Result<Self> {
        op.ignore(&["nodes_hitrates"]);
        let (trees, ids) = (required(op, "nodes_treeids")?, required(op, "nodes_nodeids")?);
        let (if_true, if_false) = (required(op, "nodes_truenodeids")?, required(op, "nodes_falsenodeids")?);
        let (mut features, thresholds) =
            (required(op, "nodes_featureids")?, op.floats("nodes_values").unwrap_or_default());
        let modes = op.texts("nodes_modes").unwrap_or_default();
        let nan_is_true = op.ints("nodes_missing_value_tracks_true").unwrap_or_default();
        let lengths = [
            trees.len(),
            ids.len(),
            if_true.len(),
            if_false.len(),
            features.len(),
            thresholds.len(),
            modes.len(),
        ];
        ensure!(lengths.iter().all_equal(), "the lists of its nodes differ in length");

        let positions: HashMap<_, _> = izip!(&trees, &ids).map(|(&tree, &id)| (tree, id)).zip(0..).collect();
        let mut successors = Vec::new();
        for (own, mode) in modes.iter().enumerate() {
            let known = COMPARISONS.iter().find(|(name, _)| name == mode);
            let (_, [below, at, above]) =
                *known.with_context(|| format!("the mode `{mode}` is not supported"))?;
            if mode == "LEAF" {
                features[own] = 0;
                successors.push([own; 4]);
                continue;
            }
            let child = |id| positions.get(&(trees[own], id)).context("one of its trees lacks a node");
            let children = [*child(if_false[own])?, *child(if_true[own])?];
            let nan = nan_is_true.get(own).is_some_and(|&flag| flag != 0) || mode == "BRANCH_NEQ";
            successors.push([below, at, above, nan].map(|holds| children[usize::from(holds)]));
        }
        let roots = (0..trees.len()).unique_by(|&own| trees[own]).collect();
        Ok(Self { positions, features, thresholds, successors, roots })
    }

    /// The leaf that each of `x[samples, features]` reaches in each tree.
    fn leaves<'a>(&self, op: Call<'a>, x: Expr<'a>) -> Result<Expr<'a>> {
        let count = self.successors.len();
        let features = op.table(DType::I32, &[count], |node| self.features[node])?;
        let thresholds = op.table(x.dtype(), &[count], |node| self.thresholds[node])?;
        let successors = op.table(DType::I32, &[4 * count], |k| self.successors[k / 4][k % 4] as i64)?;
        let roots = op.table(DType::I32, &[self.roots.len()], |tree| self.roots[tree] as i64)?;
        let mut reached = roots.broadcast(&[x.shape()[0], self.roots.len()])?;
        let mut level = self.roots.clone();
        for depth in 0.. {
            let below = level
                .iter()
                .flat_map(|&node| self.successors[node].into_iter().filter(move |&next| next != node));
            level = below.unique().collect();
            if level.is_empty() {
                break;
            }
            ensure!(depth < count, "one of its trees has a cycle");
            check_steps(depth)?;
            let (feature, threshold) =
                (x.take_along(1, features.take(0, reached)?)?, thresholds.take(0, reached)?);
            let case = feature.ge(threshold).cast(DType::I32) + feature.gt(threshold).cast(DType::I32);
            reached = successors.take(0, reached * 4.0 + case.unless(feature.is_nan(), 3.0))?;
        }
        Ok(reached)
    }
}

/// The attributes that list each vote's tree, leaf, column and weight.
struct VoteLists {
    trees: &'static str,
    leaves: &'static str,
    columns: &'static str,
    weights: &'static str,
}

/// What each tree gives each sample, as `[samples, trees, width]`. With a width of one, every vote counts for that column.
fn votes(op: Call, lists: VoteLists, width: usize) -> Result<Expr> {
    let (forest, x) = (Forest::of(op)?, samples(op)?);
    let (trees, ids) = (required(op, lists.trees)?, required(op, lists.leaves)?);
    let columns = required(op, lists.columns)?;
    let weights = op.floats(lists.weights).with_context(|| missing(lists.weights))?;
    ensure!(
        [trees.len(), ids.len(), columns.len()] == [weights.len(); 3],
        "the lists of its leaves differ in length"
    );
    let shape = [forest.successors.len(), width];
    let mut table = vec![0.0; check_foldable(&shape)?];
    for (tree, id, column, weight) in izip!(trees, ids, columns, weights) {
        let leaf = forest.positions.get(&(tree, id)).context("one of its trees lacks a leaf")?;
        let column = if width == 1 { 0 } else { size(column)? };
        ensure!(column < width, "a leaf is for column {column} of {width}");
        table[leaf * width + column] += weight;
    }
    op.table(x.dtype(), &shape, |k| table[k])?.take(0, forest.leaves(op, x)?)
}

pub fn regressor(op: Call) -> Result<Expr> {
    let lists = VoteLists {
        trees: "target_treeids",
        leaves: "target_nodeids",
        columns: "target_ids",
        weights: "target_weights",
    };
    let votes = votes(op, lists, op.count("n_targets", None)?)?;
    let total = votes.reduce_away(ReduceOp::Sum, &[1])?;
    let averages = op.choice("aggregate_function", &["SUM", "AVERAGE"])? == "AVERAGE";
    let scores = if averages { total / votes.shape()[1] as f64 } else { total };
    transformed(op, scores + list(op, "base_values", scores)?)
}

pub fn classifier(op: Call) -> Result<Vec<Expr>> {
    let labels = class_labels(op, "classlabels_int64s")?;
    // Of two classes, the trees may score only the second: as a probability, or as a margin if it can be negative.
    let is_binary = labels.elements() == 2 && required(op, "class_ids")?.iter().all_equal();
    let lists = VoteLists {
        trees: "class_treeids",
        leaves: "class_nodeids",
        columns: "class_ids",
        weights: "class_weights",
    };
    let total =
        votes(op, lists, if is_binary { 1 } else { labels.elements() })?.reduce_away(ReduceOp::Sum, &[1])?;
    let mut scores = total + list(op, "base_values", total)?.broadcast(&total.shape())?;
    if is_binary {
        let is_margin = op.floats("class_weights").iter().flatten().any(|&weight| weight < 0.0)
            || op.text("post_transform") == Some("LOGISTIC");
        scores = Expr::concat(&[if is_margin { -scores } else { 1.0 - scores }, scores], 1)?;
    }
    Ok(vec![best_label(op, labels, scores)?, transformed(op, scores)?])
}
