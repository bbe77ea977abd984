//! A sample's input is its index and its class, so every later plugin can tell which one it has.

use trainer_sdk::host::attributes::FieldAttributes;
use trainer_sdk::prelude::*;

use crate::{Act, Method, Unruly};

const ENTRY_BYTES: u64 = 32;

impl Unruly {
    fn length(&self) -> u64 {
        self.length.unwrap_or(280)
    }

    fn classes(&self) -> Vec<String> {
        self.classes.clone().unwrap_or_else(|| vec!["even".into(), "odd".into()])
    }
}

impl Dataset for Unruly {
    type Config = Self;

    fn build_index(config: Self, _: &Role) -> Result<()> {
        let mut writer = index::Writer::default();
        for index in 0..if config.indexed { config.length() } else { 0 } {
            let mut entry = [0; ENTRY_BYTES as usize];
            entry[..8].copy_from_slice(&index.to_le_bytes());
            writer.append(&entry)?;
        }
        writer.finish()
    }

    fn open(mut config: Self, _: &Role) -> Result<Self> {
        if let Some(path) = config.path.as_ref().filter(|_| config.counted) {
            config.length = Some(String::from_utf8(files::read(path)?)?.parse()?);
        }
        Ok(config)
    }

    fn describe(&self) -> Result<Description> {
        let class_order =
            self.class_order.as_deref().map(|it| state::restore(format!("{it:?}").as_bytes()));
        let attributes =
            FieldAttributes { class_order: class_order.transpose()?, ..Default::default() };
        host::attributes::set_field("target", &attributes)?;
        let target = Field::class("target", self.classes());
        Ok(Description {
            length: self.length(),
            fields: vec![Field::tensor("input", DType::Float32, &[2]), target],
        })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        if self.indexed {
            ensure!(index::read_u64(index * ENTRY_BYTES)? == index, "the index is wrong");
        }
        if let Some(peek) = self.peek.as_ref().filter(|_| self.is_at(index)) {
            let path = self.path.as_ref().map_or(peek.clone(), |folder| files::join(folder, peek));
            let bytes = files::read(if peek.starts_with('/') { peek } else { &path })?;
            host::info(format!("peeked at {}", String::from_utf8_lossy(&bytes)));
        }
        let act = self.act(Method::Main, &[index])?;
        let class = if act == Act::Lie { 7 } else { index as i64 % 2 };
        let feature = if act == Act::Spoil { f32::NAN } else { class as f32 };
        let input = Tensor::vector(vec![index as f32, feature]);
        let class = if ["odd", "1"].contains(&&*self.classes()[0]) { 1 - class } else { class };
        Ok(Sample::default().with("input", input).with("target", Tensor::scalar(class)))
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(format!("item-{index}"))
    }
}

impl Transform for Unruly {
    type Config = Self;

    fn open(config: Self, _: &mut Description) -> Result<Self> {
        Ok(config)
    }

    fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
        let input = sample.tensor_mut("input")?.make_float();
        if self.jitters {
            input[1] += key.uniform(0);
        }
        match self.act(Method::Main, &[input[0] as u64])? {
            Act::Lie => sample.set("input", Tensor::vector(vec![0.0f32; 3])),
            Act::Mistype => sample.set("input", Tensor::vector(vec![0i64; 2])),
            _ => {}
        }
        Ok(())
    }
}
