//! Keeps the plans of the batch shapes that were seen last.

/// A cache that drops its least recently used entry. It is meant for tens of entries.
pub struct PlanCache<K, V> {
    capacity: usize,
    /// The most recently used comes first.
    entries: Vec<(K, V)>,
}

impl<K: PartialEq + Clone, V> PlanCache<K, V> {
    /// A cache of `capacity` entries, and of one at the least.
    pub fn new(capacity: usize) -> Self {
        Self { capacity: capacity.max(1), entries: Vec::new() }
    }

    pub fn get(&mut self, key: &K) -> Option<&V> {
        let at = self.entries.iter().position(|(other, _)| other == key)?;
        self.entries[..=at].rotate_right(1);
        Some(&self.entries[0].1)
    }

    /// For a key that it does not hold.
    pub fn insert(&mut self, key: K, value: V) {
        self.entries.truncate(self.capacity - 1);
        self.entries.insert(0, (key, value));
    }

    /// The value for `key`. If `make` has to be called and fails, the cache stays as it was.
    pub fn get_or_try_insert<E>(
        &mut self,
        key: &K,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<&V, E> {
        if self.get(key).is_none() {
            self.insert(key.clone(), make()?);
        }
        Ok(&self.entries[0].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(cache: &mut PlanCache<char, ()>, key: char) -> bool {
        cache.get_or_try_insert(&key, || Err(())).is_ok()
    }

    #[test]
    fn the_least_recently_used_entry_goes_first() {
        let mut cache = PlanCache::new(2);
        for key in "abac".chars() {
            cache.get_or_try_insert(&key, || Ok::<_, ()>(())).unwrap();
        }
        assert!(!holds(&mut cache, 'b'));
        assert!(holds(&mut cache, 'a') && holds(&mut cache, 'c'));
    }
}
