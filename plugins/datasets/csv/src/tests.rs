use trainer_sdk::testing::{Json, evaluation, json, open_dataset, take_log, training};

use super::*;

/// A file as the host would see it.
#[derive(Debug, PartialEq)]
struct Table {
    description: Description,
    inputs: Vec<f32>,
    targets: Vec<f32>,
}

/// `keys` is a JSON object, which adds to `path` and `label = "y"`.
fn load_as(bytes: impl AsRef<[u8]>, keys: &str, role: &Role) -> Result<(Table, Vec<String>)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("t.csv");
    std::fs::write(&path, bytes)?;
    let mut config: Json = keys.parse()?;
    config["path"] = json!(path);
    if config.get("label").is_none() {
        config["label"] = json!("y");
    }
    let csv: Csv = open_dataset(&config, role)?;
    let mut table = Table { description: csv.describe()?, inputs: vec![], targets: vec![] };
    for index in 0..csv.length {
        let mut sample = csv.get(index)?;
        table.inputs.extend(&*sample.tensor_mut("input")?.make_float());
        if let Ok(target) = sample.tensor_mut("target") {
            table.targets.extend(&*target.make_float());
        }
    }
    Ok((table, (0..csv.length).map(|index| csv.name(index)).collect::<Result<_>>()?))
}

fn load(bytes: impl AsRef<[u8]>, keys: &str) -> Result<Table> {
    Ok(load_as(bytes, keys, &training())?.0)
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_dialect_and_encoding_gives_the_same_samples() -> Result<()> {
    const CLEAN: &str = "é€,b,y\n1.5,2,0\n-3,0.25,1\n";
    let clean = load(CLEAN, "{}")?;
    assert_eq!((&*clean.inputs, &*clean.targets), (&[1.5, 2., -3., 0.25][..], &[0., 1.][..]));
    assert_eq!(clean.description.field("input")?.columns, ["é€", "b"]);
    let texts = [
        "\u{feff}é€,b,y\r\n1.5,2,0\r\n-3,0.25,1",
        "é€,b,y\r1.5,2,0\r-3,0.25,1\r",
        "sep=:\né€:b:y\n1.5:2:0\n-3:0.25:1\n",
        "é€;b;y\n1,5;2;0\n−3;0,25;1,0\n",
        "é€\tb\t Y \n1.5\t 2\t0\n-3\t.25\t1\n",
        "\"é€\", \"b\" ,y\n\"1,5\",2,0\n-3,\"0,25\",\"1\"\n",
        "Results, 2024\nY,,\n,,\né€,b,y\n\n1.5,2,0\n,,\n-3,0.25,1\n \n",
        "é€,b,y,,\n1.5,2,0,\n-3,25e-2,1,,,\n",
        ",Unnamed: 0,é€,b,y\n0,0,1.5,2,0.0\n1,1,-3,0.25,1.0\n",
        "y,é€,,b\n0,1.5,,2\n1,-3,,0.25\n",
    ];
    let encoded = [
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes),
    ];
    for bytes in texts.map(Vec::from).into_iter().chain(encoded) {
        assert_eq!(load(&bytes, "{}").as_ref(), Ok(&clean), "{}", String::from_utf8_lossy(&bytes));
    }
    for (bytes, encoding) in [
        (utf16(CLEAN, u16::to_le_bytes), "utf-16le"),
        (b"\xe9\x80,b,y\n1.5,2,0\n-3,0.25,1\n".to_vec(), "windows-1252"),
        (b"\xa8\xa6\x80,b,y\n1.5,2,0\n-3,0.25,1\n".to_vec(), "GBK"),
    ] {
        let refusal = load(&bytes, "{}").unwrap_err().message;
        assert!(refusal.contains("t.csv:1") && refusal.contains("`encoding`"), "{refusal}");
        assert_eq!(load(&bytes, &json!({"encoding": encoding}).to_string()).as_ref(), Ok(&clean));
    }
    // A byte-order mark outranks the key.
    assert_eq!(load(format!("\u{feff}{CLEAN}"), r#"{"encoding": "gbk"}"#).as_ref(), Ok(&clean));
    let wide = load("a¦y\n1¦ \"x¦z\"\n2¦w\n", r#"{"delimiter": "¦"}"#)?;
    assert_eq!(wide.description.field("target")?.classes, ["w", "x¦z"]);
    Ok(())
}

#[test]
fn booleans_are_read_as_numbers() -> Result<()> {
    assert_eq!(load("a,b,y\nTrue,FALSE,0\nfalse,1,1\n", "{}")?.inputs, [1., 0., 0., 1.]);
    Ok(())
}

#[test]
fn an_identifier_is_a_feature_only_if_it_is_kept() -> Result<()> {
    for name in ["id", "Row ID", "user_id", "PassengerId", "index"] {
        let text = format!("{name},a,y\n7,0.5,0\n8,1.5,1\n");
        let refusal = load(&text, "{}").unwrap_err().message;
        assert!(refusal.contains(&format!("ignore = [\"{name}\"]")), "{refusal}");
        assert_eq!(load(&text, &json!({"ignore": [name]}).to_string())?.inputs, [0.5, 1.5]);
        assert_eq!(load(&text, &json!({"keep": [name]}).to_string())?.inputs, [7., 0.5, 8., 1.5]);
    }
    assert_eq!(load("paid,COVID,index,y\n1,0,1,0\n0,1,1.5,1\n", "{}")?.inputs.len(), 6);
    Ok(())
}

#[test]
fn errors_give_the_place_and_the_cause() {
    let long_line = format!("a,y\n1,0\n{}", "1".repeat(trainer_data::lines::MAX_LINE_BYTES + 1));
    for (text, keys, expected) in [
        ("", "{}", "t.csv is empty"),
        ("a,y\n", "{}", "has a header and no rows"),
        ("1,5,0\n2,6,1\n", "{}", "t.csv:1: this row holds numbers"),
        ("a;z\n1,5;0\n", "{}", "t.csv:1: unknown column `y`, expected one of `a`, `z`"),
        ("a,z\n1,y\n2,n\n", "{}", "t.csv:1: unknown column `y`"),
        ("a,a,y\n1,2,0\n", "{}", "columns 1 and 2 are both named `a`"),
        ("a,b,y\r\n1,2,0\r\n1,,0\r\n", "{}", "t.csv:3, column 2 (`b`): the cell is empty"),
        ("a,y\nNaN,0\n", "{}", "t.csv:2, column 1 (`a`): `NaN` is a missing value"),
        ("a,y\n1e39,0\n", "{}", "not a finite float32"),
        ("a,y\nBob,0\n", "{}", "under `ignore`"),
        ("a,b,y\n1,0\n", "{}", "t.csv:2: the row has 2 cells"),
        ("a,y\n1,5,0\n", "{}", "t.csv:2: the row has 3 cells"),
        ("a,,y\n1,2,0\n", "{}", "t.csv:2, column 2: the header has no name"),
        ("a,y\n1,\"cat\n2,dog\n", "{}", "t.csv:2, column 2: a quote is opened"),
        ("a,y\n1,\"cat\n2,\"dog\"\n", "{}", "t.csv:2, column 2: text follows"),
        ("a,y\n1,\"c\"a\"t\"\n", "{}", "t.csv:2, column 2: text follows"),
        ("a,y\n1,0\n", r#"{"encoding": "klingon"}"#, "not a WHATWG encoding label"),
        ("a,y\n1,0\n", r#"{"keep": ["b"]}"#, "unknown column `b`"),
        ("a;y\n1,5;0\n1.234;1\n", "{}", "t.csv:3, column 1 (`a`): `1.234` has `.`"),
        ("a,y\n\"1,234\",0\n", "{}", "t.csv:2: the `,` in `1,234` could be"),
        ("a,y\n1,0\n2,O\n", "{}", "numbers (line 2) and words (line 3)"),
        ("a,y\n1,cat\n2,NA\n", "{}", "t.csv:3, column 2 (`y`): `NA` is missing"),
        ("a,y\n1,0\n2,\0\n", "{}", "t.csv:3: this is not text"),
        ("PK\x03\x04", "{}", "save it as text"),
        ("a,y\n1,0\n", r#"{"ignore": ["b"]}"#, "unknown column `b`"),
        ("a,y\n1,0\n", r#"{"shape": [2, 2]}"#, "has 1 features, not [2, 2]"),
        (&long_line, r#"{"delimiter": ","}"#, "t.csv:3: the line is longer"),
    ] {
        let error = load(text, keys).unwrap_err();
        assert!(error.message.contains(expected), "{error} lacks {expected}");
    }
}

#[test]
fn labels_become_classes_or_regression_targets() -> Result<()> {
    for (labels, task, classes, targets) in [
        (["2", "-100", "0"], "auto", &["0", "1", "2"][..], [2., -100., 0.]),
        (["1", "-1", "1.0"], "auto", &["-1", "1"], [1., 0., 1.]),
        (["10000", "9999", "9999"], "auto", &["9999", "10000"], [1., 0., 0.]),
        (["dog", "cat", "y"], "auto", &["cat", "dog", "y"], [1., 0., 2.]),
        (["-100", "2", "0.5"], "auto", &[], [-100., 2., 0.5]),
        (["1", "2", "3"], "regression", &[], [1., 2., 3.]),
        (["NA", "0.5", "7"], "classification", &["7", "0.5", "NA"], [2., 1., 0.]),
    ] {
        let text = format!("a,y\n1,{}\n", labels.join("\n1,"));
        let table = load(text, &json!({"task": task}).to_string())?;
        assert_eq!(table.description.field("target")?.classes, classes);
        assert_eq!(table.targets, targets);
    }
    Ok(())
}

#[test]
fn other_sets_follow_the_training_set() -> Result<()> {
    let trained = load("a,b,y\n1,2,cat\n3,4,dog\n", r#"{"shape": [1, 2]}"#)?.description;
    let role = evaluation(trained.clone());
    take_log();
    let (table, _) = load_as("y,note,B,a\ndog,hello,6,5\n", "{}", &role)?;
    assert_eq!((table.inputs, table.targets), (vec![5., 6.], vec![1.]));
    assert_eq!(table.description.field("input")?.shape, trained.field("input")?.shape);
    assert!(take_log()[0].contains("`note`"));
    for (text, expected) in [
        (
            "a,b,y\n1,2,cat\n1,2,eel\n",
            "t.csv:3, column 3 (`y`): the training set has no class `eel`",
        ),
        ("a,y\n1,cat\n", "t.csv:1: the training set's feature `b` is missing"),
    ] {
        assert!(load_as(text, "{}", &role).unwrap_err().message.ends_with(expected));
    }
    let role = Role { mode: Mode::Predict, ..role };
    let (table, _) = load_as("b,a\n2,1\n", "{}", &role)?;
    assert_eq!((table.inputs, table.targets), (vec![1., 2.], vec![]));
    let (table, _) = load_as("b,y,a\n2,,1\n4,unheard of,3\n", "{}", &role)?;
    assert_eq!(
        (table.inputs, table.targets),
        (vec![1., 2., 3., 4.], vec![Field::NO_CLASS as _; 2])
    );
    Ok(())
}

#[test]
fn a_sample_is_named_by_the_line_it_starts_on() -> Result<()> {
    let text = "note,a,y\r\n\"two\r\nlines, \"\"quoted\"\"\",1,0\r\n\r\n5\" tall,2,1\r\n";
    let (_, names) = load_as(text, r#"{"ignore": ["Note"]}"#, &training())?;
    assert!(names[0].ends_with("t.csv:2") && names[1].ends_with("t.csv:5"), "{names:?}");
    Ok(())
}

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len() as u64) as usize]
}

/// A random table in a random dialect, and its features.
fn random_file(random: &mut Random) -> (String, Vec<f32>) {
    let (delimiter, end) =
        (pick(random, &[",", ";", "\t", "|"]), pick(random, &["\n", "\r\n", "\r"]));
    let quote = pick(random, &["", "\""]);
    let decimal =
        if delimiter == "," && quote.is_empty() { "." } else { pick(random, &[".", ","]) };
    let (width, trailing) = (1 + random.below(5), pick(random, &["", delimiter]));
    let line = |cells: Vec<String>| {
        let cells: Vec<_> = cells.iter().map(|cell| format!("{quote}{cell}{quote}")).collect();
        cells.join(delimiter) + trailing + end
    };
    let mut text = pick(random, &["", "\u{feff}", "A title\n", "Made today, by me\n\n"]).to_owned();
    text += &line((0..width).map(|at| format!("x{at}")).chain(["y".into()]).collect());
    let mut features = Vec::new();
    for row in 0..1 + random.below(70) {
        let values: Vec<_> = (0..width).map(|_| (random.normal() * 400.0).round() / 4.0).collect();
        let cells = values.iter().map(|value| value.to_string().replace('.', decimal));
        text += &line(cells.chain([(row % 3).to_string()]).collect());
        features.extend(values);
    }
    (text, features)
}

#[test]
fn random_tables_come_back_exactly() {
    for seed in 0..300 {
        let (text, features) = random_file(&mut Key(seed).stream());
        assert_eq!(load(&text, "{}").map(|table| table.inputs), Ok(features), "{text}");
    }
}

#[test]
fn damaged_files_give_finite_numbers_or_an_error_that_names_the_file() {
    for seed in 0..600 {
        let mut random = Key(seed).stream();
        let mut bytes = random_file(&mut random).0.into_bytes();
        bytes.truncate(80);
        for _ in 0..=random.below(4) {
            let at = random.below(bytes.len() as u64) as usize;
            bytes[at] = pick(&mut random, b"\",;\t\r\n\0\xff\xfe\xc3 .e-y9");
        }
        match load(&bytes, "{}") {
            Ok(table) => assert!(table.inputs.iter().all(|value| value.is_finite())),
            Err(error) => assert!(error.message.contains("t.csv"), "seed {seed}: {error}"),
        }
    }
}

#[test]
fn one_label_spelt_in_two_ways_is_not_silently_two_classes() -> Result<()> {
    for other in ["Émeu", "émeu.", "éｍｅｕ"] {
        let text = format!("x,y\n1,émeu\n2,{other}\n");
        let refusal = load(&text, "{}").unwrap_err().message;
        assert!(refusal.contains("t.csv:3") && refusal.contains("two ways"), "{refusal}");
        let kept_apart = load(&text, r#"{"task": "classification"}"#)?;
        assert_eq!(kept_apart.description.field("target")?.classes.len(), 2);
    }
    let accents_apart = load("x,y\n1,émeu\n2,e\u{301}meu\n", "{}")?;
    assert_eq!(accents_apart.description.field("target")?.classes, ["émeu"]);
    Ok(())
}
