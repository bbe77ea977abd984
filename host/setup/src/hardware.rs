//! Which device a run uses.

use trainer_base::ConfigError;
use trainer_base::text::printable;
use trainer_base::watch::loading;
use trainer_config::Config;
use trainer_cuda::{Driver, Finding, LibraryKind, Settings, no_driver};
use trainer_executor::{Gpus, Hardware};
use trainer_graph::Precision;

use crate::compute::{Compute, Device};
use crate::libraries;

pub fn choose(args: &Compute, config: &Config, is_alone: bool) -> Result<Hardware, ConfigError> {
    if args.device != Device::Cpu {
        match gpus(args, config, is_alone) {
            Ok(gpus) => return Ok(Hardware::Cuda(gpus.into())),
            Err(why) if args.device == Device::Cuda => {
                let advice = "`trainer doctor` lists what is found. `pip install torch` installs all but the driver.";
                return Err(ConfigError::new("--device cuda", why).with_lines([advice.to_owned()]));
            }
            Err(why) => tracing::info!("running on the CPU, since {}", printable(&why)),
        }
    }
    if config.train.precision == Precision::Tf32 {
        tracing::warn!("the CPU has no TF32, and computes in float32 (train.precision)");
    }
    Ok(Hardware::Cpu)
}

/// An error completes "since …".
fn gpus(args: &Compute, config: &Config, is_alone: bool) -> Result<Gpus, String> {
    // Before the survey, which a machine with no GPU need not wait for.
    let driver = loading("looking for GPUs", &config.limits, Driver::get);
    let driver = driver.map_err(|error| no_driver(&error))?;
    let (found, count, first) = (&driver.gpus, driver.gpus.len(), &driver.gpus[0]);
    // Tasks that see one GPU each have most likely been given their own.
    let ranks = args.ranks * if count > args.ranks { args.tasks.sharing_gpus().0 } else { 1 };
    if let Some(other) = found.iter().take(ranks).find(|gpu| gpu.name != first.name) {
        let (first, other) = (&first.name, &other.name);
        return Err(format!(
            "{first} and {other} would give different results; choose GPUs of one model with \
             CUDA_VISIBLE_DEVICES"
        ));
    }
    let precision = config.train.precision;
    if !first.precisions().contains(&precision) {
        return Err(format!("{} supports only float32 (train.precision)", first.name));
    }

    let (survey, has_peers) = (libraries::survey(&config.limits), ranks > 1 || !is_alone);
    let libraries = survey.libraries(has_peers)?;
    if ranks > count {
        let few =
            |why| format!("{ranks} ranks need one GPU each, and the driver finds {count}; {why}");
        libraries.allow_sharing().map_err(few)?;
    }
    survey.passed_over.iter().for_each(|why| tracing::warn!("ignored: {}", printable(why)));
    let cudnn = survey.finding(LibraryKind::Cudnn);
    if let Finding::Unusable { .. } = cudnn {
        let why = printable(&cudnn.to_string());
        tracing::warn!(
            "convolutions use im2col and cuBLAS, and attention cuBLAS, since cuDNN {why}"
        );
    }
    let (uses_cudnn, is_exact) = (cudnn.usable().is_some(), config.train.exact);
    let settings = Settings { precision, uses_cudnn, has_peers, is_exact, ..Settings::default() };
    Ok(Gpus { gpu: first.clone(), count, settings, libraries, driver: driver.description() })
}
