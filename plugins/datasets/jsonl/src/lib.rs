//! A sample for each line of JSON Lines files.

use trainer_data::Maskable;
use trainer_data::features::Encoded;
use trainer_data::jsonl::JsonLines;
use trainer_data::table::Table;
use trainer_sdk::prelude::*;

dataset!(Maskable<Encoded<Table<JsonLines>>>);

#[cfg(test)]
mod tests {
    use trainer_data::testing::{lay_out, names_in, predicting_pets};
    use trainer_sdk::testing::{Json, json, open_dataset, prediction, put_file, training};

    use super::*;

    #[test]
    fn prediction_needs_no_labels_and_ignores_other_columns() -> Result<()> {
        for (trained, new) in [
            (
                r#"{"a": 1, "b": 2, "y": "cat"}"#,
                [r#"{"b": 2, "id": "x", "a": 1, "y": "owl"}"#, r#"{"a": 3, "b": 4}"#],
            ),
            (
                r#"{"v": [1, 2], "y": [0, 1]}"#,
                [r#"{"id": "x", "v": [1, 2], "y": [9]}"#, r#"{"v": [3, 4]}"#],
            ),
        ] {
            let table = json!({"path": "rows.jsonl", "label": "y"});
            put_file("rows.jsonl", trained);
            let role =
                prediction(open_dataset::<Table<JsonLines>>(&table, &training())?.describe()?);
            put_file("rows.jsonl", new.join("\n"));
            let rows: Table<JsonLines> = open_dataset(&table, &role)?;
            for (input, index) in [[1.0, 2.0], [3.0, 4.0]].into_iter().zip(0..) {
                assert_eq!(rows.get(index)?.tensor("input")?.values::<f32>()?, input);
            }
        }
        Ok(())
    }

    #[test]
    fn a_model_of_images_predicts_plain_ones() -> Result<()> {
        let folder = tempfile::tempdir()?;
        lay_out(folder.path(), &[("b.png", ""), ("a.png", "")])?;
        let table = json!({"path": folder.path(), "input": "image", "label": "y"});
        let rows: Table<JsonLines> = open_dataset(&table, &predicting_pets("target")?)?;
        assert_eq!(names_in(folder.path(), &rows)?, ["a.png", "b.png"]);
        Ok(())
    }

    #[test]
    fn rows_are_read_back_whatever_the_order_and_case_of_their_keys() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        for seed in 0..200 {
            let mut random = Key(seed).stream();
            let rows: Vec<_> =
                (0..1 + random.below(6)).map(|_| [(); 3].map(|()| random.normal())).collect();
            let lines = rows.iter().enumerate().map(|(nth, row)| {
                let mut keys = [
                    ("a", json!(row[0])),
                    ("b", json!(row[1].to_string())),
                    ("c", json!(row[2])),
                    ("y", json!(nth)),
                ];
                random.shuffle(if nth > 0 { &mut keys } else { &mut [] });
                let spelt = keys.map(|(key, value)| {
                    (
                        if random.chance(0.3) {
                            format!(" {}", key.to_uppercase())
                        } else {
                            key.into()
                        },
                        value,
                    )
                });
                format!(
                    "{}{}",
                    Json::Object(spelt.into_iter().collect()),
                    ["\n", "\r\n", "\n\n"][random.below(3) as usize]
                )
            });
            std::fs::write(&file, lines.collect::<String>())?;
            let table: Table<JsonLines> =
                open_dataset(&json!({"path": file.path(), "label": "y"}), &training())?;
            assert_eq!(table.describe()?.length, rows.len() as u64);
            for (nth, row) in rows.iter().enumerate() {
                let sample = table.get(nth as u64)?;
                assert_eq!(sample.tensor("input")?.values::<f32>()?, row);
                assert_eq!(sample.tensor("target")?.values::<i64>()?, [nth as i64]);
            }
        }
        Ok(())
    }
}
