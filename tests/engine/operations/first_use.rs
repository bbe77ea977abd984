//! The check on first use raises no false alarm, and runs every kernel that a plan would.

use std::collections::BTreeSet;
use std::sync::Arc;

use trainer_cuda::{Cuda, Settings};
use trainer_graph::{Instruction, PlanOptions, Precision};
use trainer_kernel_checks::{FirstUse, trials};

use crate::gpu::{in_own_process, nvidia};
use crate::support::{Case, Harness, Net, SGD, read, survey};

#[test]
#[ignore = "slow tier"]
fn every_fixture_passes_and_no_kernel_is_left_out() {
    let mut variables = nvidia::standins(false);
    let serial = tempfile::tempdir().unwrap();
    variables.push(("STANDIN_SERIAL", serial.path().into()));
    in_own_process(variables, || {
        let (libraries, mut checked) = (survey().libraries(false).unwrap(), BTreeSet::new());
        let setups = [(Precision::F32, true), (Precision::Tf32, true), (Precision::Bf16, true)];
        for (precision, uses_cudnn) in setups.into_iter().chain([(Precision::Bf16, false)]) {
            for case in Case::all().into_iter().chain(read("patterns")) {
                let (model, _) = case.graph.model();
                let mut harness = Harness::plain(&model);
                harness.options =
                    PlanOptions { precision, channels_last_weights: true, ..harness.options };
                let plan = match case.gradients.is_empty() {
                    true => harness.plan(&model, trainer_graph::LossSource::None),
                    false => harness.training_plan(&model, &Net::projection(&model)),
                };
                let settings = Settings { precision, uses_cudnn, ..Settings::default() };
                let mut gpu = Cuda::new(Arc::clone(&harness.layout), &SGD, settings).unwrap();
                let mut checks = FirstUse::new(&gpu, &libraries, vec![SGD.method]).unwrap();
                checks.check(&mut gpu, &plan).unwrap();

                let kernels = |tasks: Vec<Instruction>| {
                    gpu.launches(&tasks).unwrap().into_iter().map(|it| it.kind)
                };
                for (task, epilogue) in
                    plan.parts().into_iter().flat_map(Instruction::with_epilogues)
                {
                    let tried: BTreeSet<_> =
                        trials(task, epilogue).into_iter().flat_map(kernels).collect();
                    for kernel in kernels([task].into_iter().chain(epilogue).cloned().collect())
                        .filter(|it| !it.starts_with("mem"))
                    {
                        assert!(
                            tried.contains(&kernel),
                            "{task} launches {kernel}, and its trials do not"
                        );
                        checked.insert(kernel);
                    }
                }
            }
        }
        assert!(checked.len() > 35, "{checked:?}");
    });
}
