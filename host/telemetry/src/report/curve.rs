//! A series of any length in bounded memory.

use trainer_base::limits::REPORT_POINTS;

/// Neighbouring points. Their extremes are kept, so that a spike still shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bucket {
    pub first: u64,
    pub last: u64,
    pub count: u64,
    pub mean: f64,
    pub low: f64,
    pub high: f64,
    /// The value at `last`.
    pub latest: f64,
}

impl Bucket {
    pub fn merged(self, next: Self) -> Self {
        let count = self.count + next.count;
        let mean = self.mean + (next.mean - self.mean) * (next.count as f64 / count as f64);
        let (low, high) = (self.low.min(next.low), self.high.max(next.high));
        Self { first: self.first, count, mean, low, high, ..next }
    }

    pub fn middle(&self) -> f64 {
        (self.first as f64).midpoint(self.last as f64)
    }
}

#[derive(Default)]
pub struct Curve {
    /// The newest point has one to itself, so that it can be replaced exactly.
    buckets: Vec<Bucket>,
    /// Points that a bucket may hold.
    capacity: u64,
}

impl Curve {
    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    pub fn last(&self) -> Option<&Bucket> {
        self.buckets.last()
    }

    /// It replaces any points from `at` on.
    pub fn add(&mut self, at: u64, value: f64) {
        self.keep(|last| last < at);
        if let [.., open, newest] = &mut self.buckets[..]
            && open.count + newest.count <= self.capacity
        {
            *open = open.merged(*newest);
            self.buckets.pop();
        }
        if self.buckets.len() >= REPORT_POINTS {
            self.buckets = merged_runs(self.buckets.chunks(2)).collect();
            self.fit_capacity();
        }
        let (mean, low, high, latest) = (value, value, value, value);
        self.buckets.push(Bucket { first: at, last: at, count: 1, mean, low, high, latest });
    }

    /// A bucket that straddles `at` goes whole: better a short gap than points that do not count.
    pub fn forget_after(&mut self, at: u64) {
        self.keep(|last| last <= at);
    }

    fn keep(&mut self, counts: impl Fn(u64) -> bool) {
        if self.last().is_some_and(|bucket| !counts(bucket.last)) {
            self.buckets.retain(|bucket| counts(bucket.last));
            self.fit_capacity();
        }
    }

    fn fit_capacity(&mut self) {
        self.capacity = self.buckets.iter().map(|bucket| bucket.count).max().unwrap_or_default();
    }
}

/// Makes one bucket of each run of neighbours.
pub fn merged_runs<'a>(runs: impl Iterator<Item = &'a [Bucket]>) -> impl Iterator<Item = Bucket> {
    runs.filter_map(|run| run.iter().copied().reduce(Bucket::merged))
}
