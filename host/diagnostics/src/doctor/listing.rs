//! The driver, the libraries and the GPUs that are found.

use bytesize::ByteSize;
use serde_json::{Map, json};
use trainer_base::output::{print_json_line, print_line};
use trainer_cuda::{Driver, Finding, LibraryKind, Survey};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn show(survey: &Survey, is_json: bool) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cpu = format!("{cores} cores, {}", trainer_cpu::instruction_set());
    let driver = survey.driver.as_ref().map_or_else(ToString::to_string, |it| it.description());
    let gpus = survey.driver.as_ref().map_or(&[][..], |Driver { gpus, .. }| gpus);
    let capability = |architecture| format!("{}.{}", architecture / 10, architecture % 10);

    if is_json {
        let library = |kind: LibraryKind| match survey.finding(kind) {
            Finding::Usable(it) => json!({ "version": it.version.to_string(), "path": it.path }),
            other => json!({ "error": other.to_string() }),
        };
        let libraries = LibraryKind::ALL.map(|kind| (kind.to_string(), library(kind)));
        let gpus = gpus.iter().map(|it| {
            json!({ "name": it.name, "compute_capability": capability(it.architecture), "memory_bytes": it.memory })
        });
        return print_json_line(&json!({
            "trainer": VERSION,
            "cpu": cpu,
            "driver": driver,
            "libraries": Map::from_iter(libraries),
            "passed_over": survey.passed_over,
            "gpus": Vec::from_iter(gpus),
            "lacking": survey.libraries(false).err(),
        }));
    }
    let line =
        |name: &str, text: &dyn std::fmt::Display| print_line(format_args!("{name:<15}{text}"));
    print_line(format_args!("trainer {VERSION}"));
    line("CPU", &cpu);
    line("NVIDIA driver", &driver);
    for kind in LibraryKind::ALL {
        line(&kind.to_string(), &survey.finding(kind).to_string().replace('\n', " "));
    }
    survey.passed_over.iter().for_each(|why| line("Ignored", &why.replace('\n', " ")));
    for (nth, gpu) in gpus.iter().enumerate() {
        let (capability, memory) = (capability(gpu.architecture), ByteSize(gpu.memory as u64));
        line(
            &format!("GPU {nth}"),
            &format_args!("{}, compute capability {capability}, {memory}", gpu.name),
        );
    }
}
