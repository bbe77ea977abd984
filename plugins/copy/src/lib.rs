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
