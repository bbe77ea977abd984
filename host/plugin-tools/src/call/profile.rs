//! The time that a call spends in each of a plugin's functions.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde::Deserialize;
use trainer_base::output::print_error;
use trainer_base::text::{clipped, printable};
use trainer_sandbox::Profiler;

use super::kinds::Call;
use crate::failure::Failure;

const REPEATED_FOR: Duration = Duration::from_secs(2);
const ROWS: usize = 15;

pub fn repeat(profiler: &Profiler, call: &mut Call) -> Result<(), Failure> {
    let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    let began = Instant::now();
    profiler.start().map_err(|error| Failure::Wrong(format!("{error:#}")))?;
    while began.elapsed() < REPEATED_FOR {
        call()?;
    }
    Ok(())
}

/// What is read of the Firefox Profiler's format. A table is a list for each of its columns.
#[derive(Deserialize)]
struct Profile {
    threads: [Thread; 1],
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Thread {
    samples: Samples,
    stack_table: Stacks,
    frame_table: Frames,
    func_table: Functions,
    string_array: Vec<String>,
}

#[derive(Deserialize)]
struct Samples {
    stack: Vec<Option<usize>>,
}

#[derive(Deserialize)]
struct Stacks {
    /// The caller's stack.
    prefix: Vec<Option<usize>>,
    frame: Vec<usize>,
}

#[derive(Deserialize)]
struct Frames {
    func: Vec<usize>,
}

#[derive(Deserialize)]
struct Functions {
    name: Vec<usize>,
}

/// On standard error, since the result may be on standard output.
pub fn print(profiler: Profiler) -> Result<(), String> {
    let json = profiler.finish().map_err(|error| format!("{error:#}"))?;
    let Profile { threads: [thread] } =
        serde_json::from_slice(&json).map_err(|it| it.to_string())?;
    let Thread { samples, stack_table, frame_table, func_table, string_array } = &thread;
    let function =
        |stack: usize| &*string_array[func_table.name[frame_table.func[stack_table.frame[stack]]]];
    let (mut counts, total) =
        (HashMap::<&str, [usize; 2]>::new(), samples.stack.iter().flatten().count());
    for &innermost in samples.stack.iter().flatten() {
        counts.entry(function(innermost)).or_default()[0] += 1;
        let callers = std::iter::successors(Some(innermost), |&stack| stack_table.prefix[stack]);
        BTreeSet::from_iter(callers.map(function))
            .into_iter()
            .for_each(|it| counts.entry(it).or_default()[1] += 1);
    }
    let mut rows = Vec::from_iter(counts);
    rows.sort_by(|one, other| other.1.cmp(&one.1).then(one.0.cmp(other.0)));

    print_error(format_args!("{total} samples fell inside the plugin\n  SELF   TOTAL  FUNCTION"));
    for (name, counts) in rows.into_iter().take(ROWS) {
        let [own, with_callees] = counts.map(|count| 100.0 * count as f64 / total as f64);
        print_error(format_args!(
            "{own:5.1}%  {with_callees:5.1}%  {}",
            printable(&clipped(without_hash(name).into()))
        ));
    }
    Ok(())
}

/// Rust ends a function's name with one.
fn without_hash(name: &str) -> &str {
    let is_hash = |it: &str| it.len() == 16 && u64::from_str_radix(it, 16).is_ok();
    name.rsplit_once("::h").filter(|(_, rest)| is_hash(rest)).map_or(name, |(path, _)| path)
}
