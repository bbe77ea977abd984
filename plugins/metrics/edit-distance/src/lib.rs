//! Decodes `output` by its best path, as CTC has it, and compares the text with `target`.

use trainer_sdk::prelude::*;
use trainer_sdk::sequences::{Sequence, characters, sequences};

struct EditDistance {
    characters: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Target>,
}

#[derive(Serialize, Deserialize)]
struct Target {
    text: String,
    length: usize,
    distance: usize,
}

#[derive(Default)]
struct Tally {
    lines: f64,
    exact: f64,
    edits: f64,
    characters: f64,
}

impl EditDistance {
    fn decode(&self, scores: &[f32]) -> Vec<usize> {
        let first_best =
            |frame: &[f32]| (0..frame.len()).rev().max_by(|&a, &b| frame[a].total_cmp(&frame[b]));
        let mut path: Vec<_> =
            scores.chunks(self.characters.len() + 1).filter_map(first_best).collect();
        path.dedup();
        path.retain(|&class| class < self.characters.len());
        path
    }

    fn spell(&self, classes: &[usize]) -> String {
        classes.iter().map(|&class| &*self.characters[class]).collect()
    }
}

impl Metric for EditDistance {
    type Config = ();
    type Record = Record;
    type Tally = Tally;

    fn open((): (), data: &Description) -> Result<Self> {
        Ok(Self { characters: characters(data)?.to_vec() })
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let record = |Sequence { scores, target }| {
            let read = self.decode(scores);
            let target = target.map(|it: Vec<_>| Target {
                text: self.spell(&it),
                length: it.len(),
                distance: strsim::generic_levenshtein(&read, &it),
            });
            Record { text: self.spell(&read), target }
        };
        Ok(sequences(batch, self.characters.len())?.into_iter().map(record).collect())
    }

    fn fold(&self, tally: &mut Tally, record: Record) -> Result<()> {
        if let Some(Target { length, distance, .. }) = record.target {
            tally.lines += 1.0;
            tally.exact += f64::from(distance == 0);
            tally.edits += distance as f64;
            tally.characters += length as f64;
        }
        Ok(())
    }

    fn finish(&self, Tally { lines, exact, edits, characters }: Tally) -> Result<Vec<Figure>> {
        if lines == 0.0 {
            return Ok(Vec::new());
        }
        Ok(vec![
            Figure::new("exact_match", exact / lines, Better::WhenHigher),
            Figure::new("edit_distance", edits / lines, Better::WhenLower),
            Figure::new("character_error_rate", edits / characters.max(1.0), Better::WhenLower),
        ])
    }
}

metric!(EditDistance);
