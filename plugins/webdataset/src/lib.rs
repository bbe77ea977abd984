//! Images and labels from tar shards, in which the files of a sample share a name up to its first
//! full stop. Plain shards are read in place; the images of gzipped ones go into the index.

use std::collections::HashMap;
use std::io::{self, Read};

use flate2::bufread::MultiGzDecoder;
use tar::{Archive, Entries};
use trainer_data::Maskable;
use trainer_data::folders::{files_at, has_extension, is_litter};
use trainer_data::labels::{Label, Labels, Target, Task};
use trainer_data::pictures::{self, Channels, EXTENSIONS, with_input};
use trainer_data::records::{RecordWriter, Records};
use trainer_data::shelf::{Known, Place, Shelf, ShelfWriter, Tally};
use trainer_sdk::prelude::*;

const SHARDS: [&str; 3] = ["tar", "tar.gz", "tgz"];
const BLOCK: u64 = 512;
const LONGEST_LABEL: u64 = 1 << 20;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// A `.tar`, `.tar.gz` or `.tgz`, or a folder of them.
    #[schemars(example = &"shards")]
    path: String,
    /// The extension of a sample's image. By default, that of any image.
    input: Option<String>,
    /// The extension of a sample's label. By default, `"cls"`, or `"json"` with `label_key`.
    label: Option<String>,
    /// The label's key, if its file is a JSON object.
    label_key: Option<String>,
    /// The channels that images are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    #[serde(default)]
    task: Task,
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    shard: u64,
    /// Empty for a plain image, which is a shard of its own.
    key: String,
    image: Option<(Place, u64)>,
    label: Option<Label>,
}

#[derive(Serialize, Deserialize)]
struct WebDataset {
    shards: Shelf,
    entries: Records,
    channels: Channels,
    target: Option<Target>,
}

struct Scan<'a> {
    config: &'a Config,
    writer: index::Writer,
    entries: RecordWriter,
    labels: Labels,
    others: Tally,
    /// Whether the first sample has a label, unless the config says so.
    is_labelled: Option<bool>,
    /// Then labels are not read.
    is_prediction: bool,
}

impl Scan<'_> {
    /// `size` is that of a shard which is read in place.
    fn shard(&mut self, members: Entries<impl Read>, shard: u64, size: Option<u64>) -> Result<()> {
        // `tar` packs a folder in any order, so a sample's files may lie apart.
        let (mut samples, mut places, mut end) = (Vec::<Entry>::new(), HashMap::new(), 0);
        for member in members {
            let mut member =
                member.map_err(|error| Error::from(error).at("it is not a whole tar archive"))?;
            let name =
                String::from_utf8_lossy(&member.path_bytes()).trim_start_matches("./").to_owned();
            end = member.raw_file_position().saturating_add(member.size());
            ensure!(size.is_none_or(|size| end <= size), "it is cut short, within {name}");
            let base = name.rfind('/').map_or(0, |slash| slash + 1);
            let stop = name[base..].find('.').filter(|_| !name.split('/').any(is_litter));
            let kind = member.header().entry_type();
            ensure!(
                stop.is_none() || !(kind.is_hard_link() || kind.is_symlink()),
                "{name} is a link; pack with tar's --dereference and --hard-dereference"
            );
            let Some(stop) = stop.filter(|_| kind.is_file()) else {
                continue;
            };
            let (key, extension) = (&name[..base + stop], name[base + stop + 1..].to_lowercase());
            let is_image = self.config.is_image(&extension);
            let is_label = !self.is_prediction && self.config.label() == extension;
            if !is_image && !is_label {
                if has_extension(&name, &EXTENSIONS) && self.config.input.is_none() {
                    self.others.add(&name);
                }
                continue;
            }
            let at = *places.entry(key.to_owned()).or_insert_with(|| {
                samples.push(Entry { shard, key: key.to_owned(), ..Entry::default() });
                samples.len() - 1
            });
            if is_label {
                let label = self.label(&mut member, at as u64).map_err(|error| error.at(&name))?;
                ensure!(samples[at].label.replace(label).is_none(), "{name} comes twice");
                continue;
            }
            let mut place = Place { file: Some(shard), offset: member.raw_file_position() };
            if size.is_none() {
                place = Place::next_in(&self.writer);
                self.writer.reserve(member.size())?;
                ensure!(
                    io::copy(&mut member, &mut self.writer)? == member.size(),
                    "it is cut short, within {name}"
                );
            }
            let is_first = samples[at].image.replace((place, member.size())).is_none();
            ensure!(is_first, "{key} has two images; set `input` to the extension of one");
        }
        ensure!(
            size.is_none_or(|size| size - end >= BLOCK),
            "it is cut short: it lacks the zeros that end an archive"
        );
        samples.iter().try_for_each(|sample| self.add(sample))
    }

    fn label(&mut self, member: &mut tar::Entry<impl Read>, nth: u64) -> Result<Label> {
        ensure!(member.size() <= LONGEST_LABEL, "a label has at most {LONGEST_LABEL} bytes");
        let text = io::read_to_string(member)?;
        let text = text.trim_start_matches('\u{feff}');
        let Some(key) = &self.config.label_key else {
            let is_object = text.trim_start().starts_with('{');
            ensure!(!is_object, "it is a JSON object; set `label_key` to the key of the label");
            return self.labels.read_plain(text, nth);
        };
        match &serde_json::from_str::<serde_json::Value>(text)?[key] {
            serde_json::Value::String(word) => self.labels.read_plain(word, nth),
            serde_json::Value::Number(number) => self.labels.read_plain(&number.to_string(), nth),
            _ => bail!("it has no number or text under `{key}`"),
        }
    }

    fn add(&mut self, sample: &Entry) -> Result<()> {
        let (key, has_label) = (&sample.key, sample.label.is_some());
        ensure!(sample.image.is_some(), "{key} has a label and no image");
        let is_alike = *self.is_labelled.get_or_insert(has_label) == has_label;
        let how =
            if has_label { "has a label, and earlier samples have none" } else { "has no label" };
        ensure!(is_alike, "{key} {how} (.{})", self.config.label());
        self.entries.push(&mut self.writer, sample)
    }
}

impl Config {
    fn label(&self) -> String {
        let usual = if self.label_key.is_some() { "json" } else { "cls" };
        self.label.as_deref().unwrap_or(usual).trim_start_matches('.').to_lowercase()
    }

    fn is_image(&self, extension: &str) -> bool {
        let is_named =
            |input: &String| input.trim_start_matches('.').eq_ignore_ascii_case(extension);
        self.input.as_ref().map_or(EXTENSIONS.contains(&extension), is_named)
    }
}

impl WebDataset {
    fn index_plain(images: &[Known], channels: Channels) -> Result<()> {
        let (mut writer, mut entries): (index::Writer, RecordWriter) = Default::default();
        for (image, shard) in images.iter().zip(0..) {
            let image = Some((Place { file: Some(shard), offset: 0 }, image.size));
            entries.push(&mut writer, &Entry { shard, image, ..Entry::default() })?;
        }
        let entries = entries.finish(&mut writer)?;
        let shards = Shelf::of(images.iter().map(|image| (image, ())), &mut writer)?;
        writer.finish_with(&Self { shards, entries, channels, target: None })
    }
}

impl Dataset for WebDataset {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        let (channels, labels) =
            (Channels::new(config.channels, role)?, Labels::new(config.task, role)?);
        if let Some(images) = pictures::instead_of(&config.path, &SHARDS, role)? {
            return Self::index_plain(&images, channels);
        }
        let is_prediction = role.mode == Mode::Predict;
        let is_labelled = (!is_prediction
            && config.label.as_ref().or(config.label_key.as_ref()).is_some())
        .then_some(true);
        let (writer, entries, mut shards): (_, _, ShelfWriter) = Default::default();
        let mut scan = Scan {
            config: &config,
            writer,
            entries,
            labels,
            others: Tally::default(),
            is_labelled,
            is_prediction,
        };
        for path in files_at(&config.path, &SHARDS)? {
            let (known, file) = (Known::find(&path)?, File::open(&path)?);
            let shard = shards.push(&mut scan.writer, &known, &())?;
            let scanned = if files::read_at(&path, 0, 2)? == [0x1f, 0x8b] {
                let mut archive = Archive::new(MultiGzDecoder::new(file));
                // The checksum is compared at the very end.
                scan.shard(archive.entries()?, shard, None).and_then(|()| {
                    Ok(io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)?)
                })
            } else {
                scan.shard(Archive::new(file).entries_with_seek()?, shard, Some(known.size))
            };
            scanned.map_err(|error| error.at(&path))?;
        }

        scan.others.warn("are left out, as their extension starts at their first full stop");
        let Scan { mut writer, entries, labels, is_labelled, .. } = scan;
        let (entries, shards) = (entries.finish(&mut writer)?, shards.finish(&mut writer)?);
        ensure!(
            entries.length > 0,
            key = "path",
            "{} has no JPEG, PNG, WebP or BMP image",
            config.path
        );
        let target =
            (is_labelled == Some(true)).then(|| labels.finish(&config.path, entries.length));
        writer.finish_with(&Self { shards, entries, channels, target: target.transpose()? })
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let fields =
            [self.channels.field()].into_iter().chain(self.target.as_ref().map(Target::field));
        Ok(Description { length: self.entries.length, fields: fields.collect() })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        let (Entry { image, label, .. }, mut sample) =
            (self.entries.get(index)?, Sample::default());
        if let Some((target, label)) = self.target.as_ref().zip(label) {
            sample.set("target", target.tensor(label));
        }
        let Some((place, size)) = image else { return Ok(sample) };
        with_input(sample, fields, || {
            self.channels.decode(&place.read(self.shards, 0, size.try_into()?)?)
        })
    }

    fn name(&self, index: u64) -> Result<String> {
        let Entry { shard, key, .. } = self.entries.get(index)?;
        let path = self.shards.get::<()>(shard)?.0.path;
        Ok(if key.is_empty() { path } else { format!("{path}:{key}") })
    }
}

dataset!(Maskable<WebDataset>);

#[cfg(test)]
mod tests {
    use trainer_data::testing::{lay_out, names_in, predicting_pets};
    use trainer_sdk::testing::{json, open_dataset};

    use super::*;

    #[test]
    fn prediction_takes_plain_images_or_shards_with_any_labels() -> Result<()> {
        let (folder, mut shard) = (tempfile::tempdir()?, tar::Builder::new(Vec::new()));
        let (root, role) = (folder.path(), predicting_pets("target")?);
        for name in ["z.png", "z.cls", "y.png"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(3);
            shard.append_data(&mut header, name, &b"owl"[..])?;
        }
        lay_out(root, &[("new/a.png", vec![]), ("0.tar", shard.into_inner()?)])?;
        for (path, expected) in [("new", &["new/a.png"][..]), ("", &["0.tar:z", "0.tar:y"])] {
            let table = json!({"path": root.join(path), "label": "cls"});
            assert_eq!(names_in(root, &open_dataset::<WebDataset>(&table, &role)?)?, expected);
        }
        Ok(())
    }
}
