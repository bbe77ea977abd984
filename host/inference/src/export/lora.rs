//! A run's LoRA, merged into its weights or as PEFT's adapter.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use half::{bf16, f16};
use safetensors::{Dtype, View};
use serde_json::{Value, json};
use trainer_checkpoint::Adaptation;
use trainer_graph::Adapters;

#[derive(Clone)]
pub struct Weight<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Cow<'a, [u8]>,
}

pub type Weights<'a> = BTreeMap<String, Weight<'a>>;

impl View for Weight<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}

/// Takes a matrix out, as float32, with its shape.
fn take(weights: &mut Weights, name: &str) -> Result<(Vec<f32>, [usize; 2]), String> {
    let lacking = || format!("its weights have no matrix `{name}`");
    let Weight { dtype, shape, bytes } = weights.remove(name).ok_or_else(lacking)?;
    let halves = bytes.as_chunks().0.iter().copied();
    let values = match dtype {
        Dtype::F32 => bytemuck::pod_collect_to_vec(&bytes),
        Dtype::BF16 => halves.map(|it| bf16::from_le_bytes(it).to_f32()).collect(),
        Dtype::F16 => halves.map(|it| f16::from_le_bytes(it).to_f32()).collect(),
        _ => Vec::new(),
    };
    let shape = shape.try_into().ok().filter(|_| !values.is_empty());
    Ok((values, shape.ok_or_else(lacking)?))
}

/// `W += scale * B A`. The sum is float32, since 16 bits would round much of the update away.
pub fn merge(weights: &mut Weights, adapters: &Adapters) -> Result<(), String> {
    for layer in &adapters.layers {
        let [down, up] = layer.factors().map(|name| take(weights, &name));
        let ((down, [rank, inputs]), (up, [outputs, up_rank])) = (down?, up?);
        let (mut merged, shape) = take(weights, &layer.weight)?;
        let (expected, strides) = match layer.is_transposed {
            true => ([inputs, outputs], [1, outputs]),
            false => ([outputs, inputs], [inputs, 1]),
        };
        if (shape, up_rank) != (expected, rank) {
            return Err(format!("the adapter of `{}` does not fit it", layer.name()));
        }
        for (output, factors) in up.chunks(rank).enumerate() {
            let mut update = vec![0.0; inputs];
            for (factor, row) in factors.iter().zip(down.chunks(inputs)) {
                update.iter_mut().zip(row).for_each(|(sum, it)| *sum += factor * it);
            }
            let row = merged[output * strides[0]..].iter_mut().step_by(strides[1]);
            row.zip(update).for_each(|(weight, it)| *weight += adapters.settings.scale() * it);
        }
        let bytes = bytemuck::pod_collect_to_vec(&merged).into();
        weights
            .insert(layer.weight.clone(), Weight { dtype: Dtype::F32, shape: shape.into(), bytes });
    }
    Ok(())
}

fn module_of(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or("", |it| it.0)
}

/// The tensors of adapter_model.safetensors, and adapter_config.json. `architecture` is
/// transformers' class.
pub fn adapter<'a>(
    weights: Weights<'a>,
    lora: &Adaptation,
    architecture: &str,
) -> Result<(Weights<'a>, Value), String> {
    let Adaptation { adapters: Adapters { settings, layers }, changing } = lora;
    let tasks = [
        ("CausalLM", "CAUSAL_LM"),
        ("LMHeadModel", "CAUSAL_LM"),
        ("SequenceClassification", "SEQ_CLS"),
    ];
    let task =
        tasks.into_iter().find_map(|(end, task)| architecture.ends_with(end).then_some(task));
    let factors = BTreeSet::from_iter(layers.iter().flat_map(|it| it.factors()));
    // A classifier's head is seldom in the base model's file, whether or not it was trained.
    let is_head = |name: &str| {
        task == Some("SEQ_CLS")
            && ["classifier", "score"].iter().any(|end| module_of(name).ends_with(end))
    };
    let whole = weights
        .keys()
        .filter(|&name| !factors.contains(name) && (changing.contains(name) || is_head(name)));
    let whole = BTreeSet::from_iter(whole.map(|name| module_of(name).to_owned()));

    let is_within =
        |name: &str, module: &str| module.is_empty() || name.starts_with(&format!("{module}."));
    let both = whole.iter().find(|module| layers.iter().any(|it| is_within(&it.weight, module)));
    if let Some(module) = both {
        return Err(format!(
            "PEFT cannot hold both an adapter and other weights of `{module}`; use --format hf"
        ));
    }
    let is_saved = |name: &String| {
        factors.contains(name) || whole.iter().any(|module| is_within(name, module))
    };
    let saved = weights.into_iter().filter(|(name, _)| is_saved(name));
    let saved = saved.map(|(name, weight)| (format!("base_model.model.{name}"), weight)).collect();
    let config = json!({
        "peft_type": "LORA",
        "task_type": task,
        "inference_mode": true,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": Vec::from_iter(layers.iter().map(|it| it.name())),
        "fan_in_fan_out": layers.iter().all(|it| it.is_transposed),
        "modules_to_save": Some(whole).filter(|it| !it.is_empty()),
    });
    Ok((saved, config))
}
