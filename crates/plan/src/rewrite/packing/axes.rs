//! Where a tensor has its samples and its positions, however views have moved, split or merged those axes.

use itertools::{Itertools, iproduct, izip};
use truexec_ir::Index;

/// The ids of the variables that stand for a token's sample and position. They lie beyond those of any axis.
const SAMPLE: usize = 1 << 10;
const POSITION: usize = SAMPLE + 1;

/// The batch and the sequence, at their bounds.
#[derive(Clone, Copy)]
pub struct Grid {
    pub samples: usize,
    pub length: usize,
}

/// How the elements of a tensor fall to tokens.
///
/// The tensor's packed form has the tokens on its first axis, and then what is left of each axis of its own.
#[derive(Clone)]
pub struct TokenAxes(Vec<Axis>);

/// A coordinate is `token` plus a number below `rest`.
#[derive(Clone)]
struct Axis {
    token: Index,
    /// `None` if the token leaves nothing of the axis.
    rest: Option<usize>,
}

impl Grid {
    pub fn sample(self) -> Index {
        Index::var(SAMPLE, self.samples)
    }

    pub fn position(self) -> Index {
        Index::var(POSITION, self.length)
    }

    /// `index` with other variables, of these ids, for the token's sample and position.
    pub fn renumbered(index: &Index, [sample, position]: [usize; 2]) -> Index {
        index.substitute(&|var| match var.id {
            SAMPLE => Index::var(sample, var.extent),
            POSITION => Index::var(position, var.extent),
            id => Index::var(id, var.extent),
        })
    }

    pub fn depends_on_token(index: &Index) -> bool {
        index.uses(SAMPLE) || index.uses(POSITION)
    }

    /// The axes of a tensor that starts with the batch and the sequence.
    pub fn leading(self, shape: &[usize]) -> Option<TokenAxes> {
        let is_leading = shape.starts_with(&[self.samples, self.length]);
        is_leading.then(|| TokenAxes::whole(shape).with(0, self.sample(), 1).with(1, self.position(), 1))
    }

    /// Every way that `shape` could hold tokens: on two axes, where heads may follow the sample, or in either order on one.
    pub fn candidates(self, shape: &[usize]) -> impl Iterator<Item = TokenAxes> {
        let Self { samples, length } = self;
        let is_pair = move |&(first, second): &(usize, usize)| {
            first != second && shape[first].is_multiple_of(samples) && shape[second] == length
        };
        let pairs = iproduct!(0..shape.len(), 0..shape.len()).filter(is_pair).map(move |(first, second)| {
            TokenAxes::whole(shape).with(first, self.sample(), shape[first] / samples).with(
                second,
                self.position(),
                1,
            )
        });
        let orders = [
            self.sample() * length as i64 + self.position(),
            self.position() * samples as i64 + self.sample(),
        ];
        let merged = shape.iter().positions(move |&size| size == samples * length);
        pairs.chain(
            iproduct!(merged, orders).map(move |(axis, flat)| TokenAxes::whole(shape).with(axis, flat, 1)),
        )
    }
}

impl TokenAxes {
    fn whole(shape: &[usize]) -> Self {
        Self(shape.iter().map(|&size| Axis { token: Index::default(), rest: Some(size) }).collect())
    }

    fn with(mut self, axis: usize, token: Index, rest: usize) -> Self {
        self.0[axis] = Axis { token: token * rest as i64, rest: Some(rest).filter(|&rest| rest > 1) };
        self
    }

    /// The same tokens in a tensor of `shape`, which differs only in axes of its own, or lacks the last ones.
    pub fn resized(&self, shape: &[usize]) -> Self {
        let resize = |(axis, &size): (&Axis, &usize)| match axis.rest {
            Some(_) if !Grid::depends_on_token(&axis.token) => Axis { rest: Some(size), ..axis.clone() },
            _ => axis.clone(),
        };
        Self(izip!(&self.0, shape).map(resize).collect())
    }

    /// The shape of the packed form.
    pub fn shape(&self, tokens: usize) -> Vec<usize> {
        std::iter::once(tokens).chain(self.0.iter().filter_map(|axis| axis.rest)).collect()
    }

    /// The tensor's coordinates at each element of the packed form.
    pub fn coordinates(&self) -> Vec<Index> {
        let mut ids = 1..;
        let mut own = |rest: usize| Index::var(ids.next().unwrap_or_default(), rest);
        self.0.iter().map(|axis| axis.token.clone() + axis.rest.map(&mut own).unwrap_or_default()).collect()
    }

    /// The axis of the packed form that is the whole of `axis`, if no token has a part in that.
    pub fn packed_axis(&self, axis: usize) -> Option<usize> {
        let Axis { token, rest } = &self.0[axis];
        let earlier = self.0[..axis].iter().filter(|axis| axis.rest.is_some()).count();
        (rest.is_some() && !Grid::depends_on_token(token)).then_some(1 + earlier)
    }

    /// The packed form's coordinates, but for the first, if the tensor at `at` is read only at the reader's own token.
    pub fn within_token(&self, at: &[Index]) -> Option<Vec<Index>> {
        let mut within = Vec::new();
        for (axis, coordinate) in izip!(&self.0, at) {
            let own = coordinate.clone() - axis.token.clone();
            (!Grid::depends_on_token(&own) && own.is_within(axis.rest.unwrap_or(1))).then_some(())?;
            within.extend(axis.rest.map(|_| own));
        }
        Some(within)
    }

    /// Where each element of a tensor of `shape` lies in `[samples, length, ..]`, followed by the packed form's axes.
    pub fn in_grid(&self, grid: Grid, shape: &[usize]) -> Vec<Index> {
        let own = |(axis, coordinate): (&Axis, Index)| Some(coordinate.modulo(axis.rest?));
        let digit = |id: usize, count: usize| {
            let of_axis = |(axis, coordinate): (&Axis, Index)| {
                let stride = axis.token.stride(id).filter(|&stride| stride > 0)?;
                Some(coordinate.floor_div(stride as usize).modulo(count))
            };
            izip!(&self.0, Index::axes(shape)).find_map(of_axis).unwrap_or_default()
        };
        let token = [digit(SAMPLE, grid.samples), digit(POSITION, grid.length)];
        token.into_iter().chain(izip!(&self.0, Index::axes(shape)).filter_map(own)).collect()
    }
}
