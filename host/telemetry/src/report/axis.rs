//! A chart's axis: its range, its ticks, and where a value falls.

use super::format;

/// About how many gaps there are between ticks.
const GAPS: f64 = 4.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Steps,
    Milliseconds,
    Bytes,
    /// Shown from zero.
    Rate,
    /// Shown by its logarithm, if it spans several decades.
    Figure,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Steps => format::count(value as u64),
            Self::Milliseconds => format::duration(value / 1e3),
            Self::Bytes => format::bytes(value),
            Self::Rate | Self::Figure => format::figure(value),
        }
    }

    /// The least round distance that is no less than `rough`.
    fn gap(self, rough: f64) -> f64 {
        let base = match self {
            Self::Bytes => 1024f64.powf(rough.log(1024.0).floor()),
            Self::Milliseconds => {
                [864e5, 36e5, 6e4].into_iter().find(|unit| rough > unit / 3.0).unwrap_or(1.0)
            }
            _ => 1.0,
        };
        let decade = base * 10f64.powf((rough / base).log10().floor());
        let gap = [1.0, 2.0, 5.0].map(|it| it * decade).into_iter().find(|gap| *gap >= rough);
        let gap = gap.unwrap_or(10.0 * decade);
        if matches!(self, Self::Rate | Self::Figure) { gap } else { gap.max(1.0) }
    }
}

pub struct Axis {
    pub is_logarithmic: bool,
    pub unit: Unit,
    /// These three are powers of ten on a logarithmic axis.
    low: f64,
    high: f64,
    gap: f64,
}

impl Axis {
    /// From zero to just `end`.
    pub fn horizontal(unit: Unit, end: f64) -> Self {
        let high = end.max(1.0);
        Self { is_logarithmic: false, unit, low: 0.0, high, gap: unit.gap(high / (GAPS + 1.0)) }
    }

    /// Widened to round ends.
    pub fn vertical(unit: Unit, low: f64, high: f64) -> Self {
        let is_logarithmic = unit == Unit::Figure && low > 0.0 && high > 50.0 * low;
        let (low, high) = match unit {
            _ if is_logarithmic => (low.log10(), high.log10()),
            Unit::Figure => (low, high),
            _ => (low.min(0.0), high),
        };
        // Ticks closer than this would all read the same.
        let least_span = (low.abs().max(high.abs()) / 100.0).max(1e-30);
        let (low, high) = match high - low < least_span {
            true if low == 0.0 => (0.0, 1.0),
            true => (low - least_span, high + least_span),
            false => (low, high),
        };
        let rough = (high - low) / (GAPS + 1.0);
        let gap = if is_logarithmic { rough.ceil() } else { unit.gap(rough) };
        let ends = if is_logarithmic { 0.25 } else { gap };
        let (low, high) = ((low / ends).floor() * ends, (high / ends).ceil() * ends);
        Self { is_logarithmic, unit, low, high, gap }
    }

    /// From 0 at the low end to 1 at the high end.
    pub fn place(&self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.log10() } else { value };
        (value - self.low) / (self.high - self.low)
    }

    /// Each one's place and label.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let first = (self.low / self.gap - 1e-6).ceil() as i64;
        let last = (self.high / self.gap + 1e-6).floor() as i64;
        (first..=last).map(|index| {
            let tick = index as f64 * self.gap;
            let value = if self.is_logarithmic { 10f64.powf(tick) } else { tick };
            let label = match self.unit {
                Unit::Milliseconds | Unit::Bytes => self.unit.show(value),
                _ => format::short(value),
            };
            (self.place(value), label)
        })
    }
}
