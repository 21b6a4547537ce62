//! The bounded list behind every cache of what was compiled while a request waited.

use std::collections::VecDeque;

/// How many shapes that were not prepared stay compiled, in an engine and in each of its contexts.
pub const CACHED_SHAPES: usize = 64;

/// At most [`CACHED_SHAPES`] items, of which the most recent comes first.
#[derive(Clone)]
pub struct Recent<T>(VecDeque<T>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Recent<T> {
    /// Makes the first item that `is_wanted` the most recent.
    pub fn select(&mut self, is_wanted: impl FnMut(&T) -> bool) -> Option<&mut T> {
        let found = self.0.iter().position(is_wanted).and_then(|position| self.0.remove(position))?;
        self.0.push_front(found);
        self.0.front_mut()
    }

    /// Returns the item that had to make room.
    pub fn add(&mut self, item: T) -> Option<T> {
        self.0.push_front(item);
        (self.0.len() > CACHED_SHAPES).then(|| self.0.pop_back()).flatten()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_unused_makes_room() {
        let mut recent = Recent::default();
        assert!((0..CACHED_SHAPES).all(|number| recent.add(number).is_none()));
        assert_eq!(recent.select(|&number| number == 0), Some(&mut 0));
        assert_eq!(recent.add(CACHED_SHAPES), Some(1));
    }
}
