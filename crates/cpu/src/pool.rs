//! Shares weights and kernels between executables, without keeping them alive.

use anyhow::Result;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Things that are found again by a key for as long as somebody uses them.
pub struct Pool<K, T>(Mutex<HashMap<K, Weak<T>>>);

impl<K, T> Default for Pool<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, T> Pool<K, T> {
    /// The thing under `key`, if it is still in use.
    pub fn get(&self, key: &K) -> Option<Arc<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(key)?.upgrade()
    }

    /// Puts `thing` under `key`.
    pub fn insert(&self, key: K, thing: T) -> Arc<T> {
        let (thing, mut things) = (Arc::new(thing), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        if things.len() == things.capacity() {
            things.retain(|_, known| known.strong_count() > 0);
        }
        things.insert(key, Arc::downgrade(&thing));
        thing
    }

    pub(crate) fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        self.get(&key).map_or_else(|| Ok(self.insert(key, make()?)), Ok)
    }
}
