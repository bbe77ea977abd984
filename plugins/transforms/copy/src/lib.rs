//! Copies a field, so that later transforms can make a second view of it.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The field to copy.
    #[serde(default = "input")]
    field: String,
    /// The name of the copy. It replaces any field of that name.
    #[schemars(example = &"view")]
    to: String,
}

fn input() -> String {
    "input".into()
}

struct Duplicate {
    from: String,
    to: String,
}

impl Transform for Duplicate {
    type Config = Config;

    fn open(Config { field: from, to }: Config, data: &mut Description) -> Result<Self> {
        // Samples to predict have none.
        if from == "target" && data.field(&from).is_err() {
            data.fields.retain(|other| other.name != to);
            return Ok(Self { from, to });
        }
        let field =
            data.field(&from).map_err(|error| Error::config("field", error.message))?.clone();
        ensure!(field.dtype.is_some(), key = "field", "`{from}` is text");
        data.fields.retain(|other| other.name != to);
        data.fields.push(Field { name: to.clone(), ..field });
        Ok(Self { from, to })
    }

    fn map_sample(&self, sample: &mut Sample, _key: Key) -> Result<()> {
        // An optional field may be absent.
        match sample.tensor(&self.from).cloned() {
            Ok(tensor) => sample.set(&self.to, tensor),
            Err(_) => drop(sample.remove(&self.to)),
        }
        Ok(())
    }
}

transform!(Duplicate);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, config, json};

    use super::*;

    #[test]
    fn only_the_target_field_may_be_missing() -> Result<()> {
        let mut data = classification_data(&[1], 2);
        data.fields.pop();
        let mut open =
            |field| Duplicate::open(config(&json!({"field": field, "to": "b"}))?, &mut data);
        assert!(open("target").is_ok() && open("other").is_err());
        assert!(data.field("b").is_err());
        Ok(())
    }
}
