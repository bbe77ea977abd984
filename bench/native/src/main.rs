//! Prints the seconds that a sample of the `synthetic` dataset takes natively, given its table as
//! JSON. It is the best of a few passes over the set.

use std::hint::black_box;
use std::time::Instant;

use trainer_sdk::testing::{open_dataset, training};

include!(concat!(env!("OUT_DIR"), "/plugin.rs"));

const PASSES: usize = 5;

fn main() -> Result<()> {
    let table = std::env::args().nth(1).unwrap_or_default().parse()?;
    let dataset: Maskable<Synthetic> = open_dataset(&table, &training())?;
    let (length, mut best) = (dataset.describe()?.length, f64::INFINITY);
    for _ in 0..PASSES {
        let start = Instant::now();
        for index in 0..length {
            black_box(dataset.get(index)?);
        }
        best = best.min(start.elapsed().as_secs_f64());
    }
    println!("{}", best / length as f64);
    Ok(())
}
