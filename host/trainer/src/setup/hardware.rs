//! Which device a run uses.

use trainer_base::text::printable;
use trainer_base::watch::blocking;
use trainer_cuda::Survey;
use trainer_graph::Precision;

use crate::backend::{Gpus, Hardware, may_share_gpus, precisions};
use crate::cli::{Compute, Device};
use crate::config::Config;
use crate::refusal::Refusal;

pub fn choose(args: &Compute, config: &Config, is_alone: bool) -> Result<Hardware, Refusal> {
    if args.device != Device::Cpu {
        // A driver in trouble can keep its first caller waiting for ever.
        match blocking("looking for GPUs", config.limits.io, || gpus(args, config, is_alone)) {
            Ok(gpus) => return Ok(Hardware::Cuda(gpus)),
            Err(why) if args.device == Device::Cuda => {
                let advice =
                    "`trainer doctor` lists what is found; LD_LIBRARY_PATH says where to look";
                return Err(Refusal::new("--device cuda", why).with_lines([advice.to_owned()]));
            }
            Err(why) => tracing::info!("computing on the CPU, since {}", printable(&why)),
        }
    }
    if config.train.precision != Precision::F32 {
        tracing::warn!("train.precision has no effect on the CPU, which computes in float32");
    }
    Ok(Hardware::Cpu)
}

/// An error completes "since …".
fn gpus(args: &Compute, config: &Config, is_alone: bool) -> Result<Gpus, String> {
    let found =
        Survey::gpus().map_err(|error| format!("the NVIDIA driver cannot be used: {error}"))?;
    let (count, first) = (found.len(), &found[0]);
    // Tasks that see one GPU each have most likely been given their own.
    let ranks = args.ranks * if count > args.ranks { args.tasks.sharing_gpus().0 } else { 1 };
    if ranks > count && !may_share_gpus() {
        return Err(format!("{ranks} ranks need a GPU each, and the driver finds {count}"));
    }
    if let Some(other) = found.iter().take(ranks).find(|gpu| gpu.name != first.name) {
        let (first, other) = (&first.name, &other.name);
        return Err(format!(
            "{first} and {other} would give other bits; choose GPUs of one kind with CUDA_VISIBLE_DEVICES"
        ));
    }
    let precision = config.train.precision;
    if !precisions(first).contains(&precision) {
        return Err(format!("{} has only float32 (train.precision)", first.name));
    }

    let (survey, has_peers) = (Survey::take(), ranks > 1 || !is_alone);
    if let Some(why) = survey.lacking(1 + usize::from(has_peers)) {
        return Err(why);
    }
    let (name, uses_cudnn) = (first.name.clone(), survey.cudnn.found.is_ok());
    Ok(Gpus { name, count, has_peers, precision, uses_cudnn, is_exact: config.train.exact })
}
