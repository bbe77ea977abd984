//! One pass over the shards, which finds each sample's files.

use std::collections::HashMap;
use std::io::{self, Read};

use flate2::bufread::MultiGzDecoder;
use tar::{Archive, Entries};
use trainer_data::excerpt;
use trainer_data::folders::{has_extension, is_litter};
use trainer_data::labels::{Labels, Task, classes_up_to, trained};
use trainer_data::pictures::{self, Channels, EXTENSIONS, LOOKED_AT};
use trainer_data::records::RecordWriter;
use trainer_data::shelf::{Known, Place, ShelfWriter};
use trainer_data::splits::Splits;
use trainer_sdk::prelude::*;

use crate::classes::Classes;
use crate::parts::{Form, Member, Part};
use crate::{Config, Entry, StoredTarget, WebDataset, bare};

const SHARDS: [&str; 3] = ["tar", "tar.gz", "tgz"];
const BLOCK: u64 = 512;
const LARGEST_LOOKED_AT: u64 = 256 << 20;
const LONGEST_LABEL: u64 = 1 << 20;

/// `tar` keeps the path that it was given, so a sample may well lie under `..` or `.cache`.
fn is_litter_in_archive(path: &str) -> bool {
    const OF_TOOLS: [&str; 5] =
        [".AppleDouble", ".git", ".ipynb_checkpoints", ".thumbnails", ".Trashes"];
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
    let is_of_tool = |it: &str| OF_TOOLS.contains(&it) || !it.starts_with('.') && is_litter(it);
    is_litter(name) || folders.split('/').any(is_of_tool)
}

pub struct Scan<'a> {
    config: &'a Config,
    role: &'a Role,
    writer: index::Writer,
    entries: RecordWriter,
    /// `input` is the first.
    parts: Vec<Part>,
    labels: Labels,
    classes: Option<Classes>,
    /// Among arrays of classes that nothing else counts.
    largest_class: i64,
    channels: Channels,
    /// The images whose depth is known.
    looked_at: u64,
    splits: Splits,
    /// Whether the first sample has a label that is no array, unless the config says so.
    is_labelled: Option<bool>,
}

impl<'a> Scan<'a> {
    pub fn new(config: &'a Config, role: &'a Role) -> Result<Self> {
        let required = (role.mode != Mode::Predict).then_some(true);
        let given = [&config.label, &config.label_key, &config.classes];
        let mut is_labelled = required.filter(|_| given.iter().any(|key| key.is_some()));
        let mut parts = vec![Part::new("input", config.input.as_deref().map(bare), Some(true))];
        if Form::of(&config.label()) == Form::Array {
            parts.push(Part::new("target", Some(config.label()), is_labelled.replace(false)));
        }
        for extension in &config.fields {
            let name = extension.trim_start_matches('.').rsplit_once('.').unwrap_or_default().0;
            let part = Part::new(name, Some(bare(extension)), required);
            let is_named = !name.is_empty() && part.form != Form::Image;
            ensure!(is_named, key = "fields", "`{extension}` is not NAME.npy or NAME.txt");
            let is_used = |other: &Part| other.name == name || other.takes(&bare(extension));
            let is_new = name != "target" && bare(extension) != config.label();
            ensure!(is_new && !parts.iter().any(is_used), key = "fields", "`{name}` is taken");
            parts.push(part);
        }
        ensure!(
            config.classes.is_none() || config.task != Task::Regression,
            key = "classes",
            "regression targets have no classes"
        );
        let classes = config.classes.as_ref().map(|file| Classes::read(&config.path, file, role));
        let (labels, classes) = (Labels::new(config.task, role)?, classes.transpose()?.flatten());
        let (writer, entries, largest_class) = Default::default();
        Ok(Self {
            config,
            role,
            writer,
            entries,
            parts,
            labels,
            classes,
            largest_class,
            channels: Channels::new(config.channels, role)?,
            looked_at: 0,
            splits: Splits::new(config.all_splits, role),
            is_labelled,
        })
    }

    pub fn run(mut self) -> Result<()> {
        let (config, mut shards) = (self.config, ShelfWriter::default());
        let takes_images = self.parts[0].form == Form::Image;
        let plain = takes_images.then(|| pictures::instead_of(&config.path, &SHARDS, self.role));
        let plain = plain.transpose()?.flatten();
        for known in plain.iter().flatten() {
            let shard = shards.push(&mut self.writer, known, &())?;
            let place = Place { file: Some(shard), offset: 0 };
            let members = vec![Some(Member { place, size: known.size, array: None })];
            let entry = Entry { shard, key: String::new(), members, answer: None };
            self.entries.push(&mut self.writer, &entry)?;
        }
        let archives = if plain.is_some() {
            Vec::new()
        } else {
            self.splits.shards_at(&config.path, &SHARDS)?
        };
        for path in archives {
            let (known, file) = (Known::find(&path)?, File::open(&path)?);
            let shard = shards.push(&mut self.writer, &known, &())?;
            let scanned = if files::read_at(&path, 0, 2)? == [0x1f, 0x8b] {
                let mut archive = Archive::new(MultiGzDecoder::new(file));
                // The checksum is compared at the very end.
                self.shard(archive.entries()?, shard, None).and_then(|()| {
                    Ok(io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)?)
                })
            } else {
                self.shard(Archive::new(file).entries_with_seek()?, shard, Some(known.size))
            };
            scanned.map_err(|error| error.at(&path))?;
        }

        self.splits.check(&config.path)?;
        let channels = self.channels;
        let (path, length) = (&config.path, self.entries.length());
        let sought = config.input.as_ref().map(|input| format!(".{} file", bare(input)));
        let sought = sought.as_deref().unwrap_or("JPEG, PNG, WebP or BMP image");
        ensure!(length > 0, key = "path", "{path} has no {sought}");

        let present = self.parts.iter().filter(|part| part.is_present == Some(true));
        let fields = present.map(|part| Ok((part.form, self.field(part, channels)?)));
        let fields = fields.collect::<Result<_>>().map_err(|error| error.at(path))?;
        let Self { mut writer, entries, labels, classes, is_labelled, .. } = self;
        let is_labelled = is_labelled == Some(true);
        let target = (is_labelled && classes.is_none()).then(|| labels.finish(path, length));
        let (entries, shards) = (entries.finish(&mut writer)?, shards.finish(&mut writer)?);
        let target = target.transpose()?;
        writer.finish_with(&WebDataset {
            shards,
            entries,
            channels,
            fields,
            is_labelled,
            target,
            classes,
        })
    }

    fn field(&self, part: &Part, channels: Channels) -> Result<Field> {
        let field = part.field(channels, self.role);
        if part.name != "target" {
            return Ok(field);
        }
        if !self.has_classes(part) {
            return Ok(Field { dtype: Some(DType::Float32), ..field });
        }
        ensure!(part.dtype != Some(DType::Float32), "classes must be saved as whole numbers");
        let names = match &self.classes {
            Some(classes) => classes.names.clone(),
            None => classes_up_to(self.largest_class, self.role)?,
        };
        Ok(Field { dtype: Some(DType::Int64), ..field.of_classes(names) })
    }

    /// Whether a target of arrays has a class at each position.
    fn has_classes(&self, target: &Part) -> bool {
        match (trained(self.role, "target"), self.config.task) {
            (Some(known), _) => !known.classes.is_empty(),
            (None, Task::Auto) => self.classes.is_some() || target.dtype != Some(DType::Float32),
            (None, task) => task == Task::Classification,
        }
    }

    /// `size` is that of a shard which is read in place.
    fn shard(&mut self, members: Entries<impl Read>, shard: u64, size: Option<u64>) -> Result<()> {
        // `tar` packs a folder in any order, so a sample's files may lie apart.
        let (mut samples, mut places, mut end) = (Vec::<Entry>::new(), HashMap::new(), 0);
        let mut others = Vec::new();
        for member in members {
            let mut member =
                member.map_err(|error| Error::from(error).at("it is not a whole tar archive"))?;
            let name =
                String::from_utf8_lossy(&member.path_bytes()).trim_start_matches("./").to_owned();
            end = member.raw_file_position().saturating_add(member.size());
            ensure!(size.is_none_or(|size| end <= size), "it is truncated, within {name}");
            let base = name.rfind('/').map_or(0, |slash| slash + 1);
            let stop = name[base..].find('.').filter(|_| !is_litter_in_archive(&name));
            let kind = member.header().entry_type();
            ensure!(
                stop.is_none() || !(kind.is_hard_link() || kind.is_symlink()),
                "{name} is a link; pack with tar's --dereference and --hard-dereference"
            );
            let Some(stop) = stop.filter(|_| kind.is_file()) else {
                continue;
            };
            let (key, extension) = (&name[..base + stop], name[base + stop + 1..].to_lowercase());
            let part = self.parts.iter().position(|part| part.takes(&extension));
            let is_label = self.role.mode != Mode::Predict && self.config.label() == extension;
            if part.is_none() && !is_label {
                if has_extension(&name, &EXTENSIONS) && self.config.input.is_none() {
                    others.push((key.to_owned(), name.clone()));
                }
                continue;
            }
            let at = *places.entry(key.to_owned()).or_insert_with(|| {
                self.splits.see_sample(key);
                let members = vec![None; self.parts.len()];
                samples.push(Entry { shard, key: key.to_owned(), members, answer: None });
                samples.len() - 1
            });
            let Some(part) = part else {
                let label = self.label(&mut member, at as u64).map_err(|error| error.at(&name))?;
                ensure!(samples[at].answer.replace(label).is_none(), "{name} appears twice");
                continue;
            };
            let found = self.member(&mut member, part, size.map(|_| shard));
            if samples[at].members[part].replace(found.map_err(|it| it.at(&name))?).is_some() {
                ensure!(self.parts[part].extension.is_none(), "{name} appears twice");
                bail!("{key} has two images; set `input` to the extension of one");
            }
        }
        ensure!(
            size.is_none_or(|size| size - end >= BLOCK),
            "it is truncated: it lacks the zeros that end an archive"
        );
        if let Some((key, name)) = others.iter().find(|(key, _)| !places.contains_key(key)) {
            bail!(
                "{name} would be skipped, since its key is `{key}` and its extension all the rest; \
                 rename it, or set `input` to the extension that is meant"
            );
        }
        samples.into_iter().try_for_each(|sample| self.add(sample))
    }

    /// `shard` is one that is read in place.
    fn member(
        &mut self,
        file: &mut tar::Entry<impl Read>,
        part: usize,
        shard: Option<u64>,
    ) -> Result<Member> {
        let place = Place { file: shard, offset: file.raw_file_position() };
        let (mut member, mut elements) =
            (Member { place, size: file.size(), array: None }, Vec::new());
        if self.parts[part].form == Form::Array {
            let (header, shape) = self.parts[part].read_header(file, member.size)?;
            member.place.offset += header.start;
            (member.size, member.array) = (header.bytes, Some((header.encoding, shape)));
            let part = &self.parts[part];
            let is_counted = self.classes.is_some() || trained(self.role, "target").is_some();
            if part.name == "target"
                && header.encoding.is_whole()
                && self.has_classes(part)
                && !is_counted
            {
                file.read_to_end(&mut elements)?;
                self.largest_class =
                    header.encoding.integers(&elements).fold(self.largest_class, i64::max);
            }
        }
        if self.parts[part].form == Form::Image
            && self.looked_at < LOOKED_AT
            && member.size < LARGEST_LOOKED_AT
        {
            file.read_to_end(&mut elements)?;
            self.looked_at += 1;
            self.channels.fit(self.role, &elements, || Ok(elements.clone()));
        }
        if shard.is_none() {
            member.place = Place::next_in(&self.writer);
            self.writer.reserve(member.size)?;
            let copied = io::copy(&mut elements.chain(file), &mut self.writer)?;
            ensure!(copied == member.size, "it is truncated");
        }
        Ok(member)
    }

    fn label(&mut self, member: &mut tar::Entry<impl Read>, nth: u64) -> Result<StoredTarget> {
        ensure!(member.size() <= LONGEST_LABEL, "a label has at most {LONGEST_LABEL} bytes");
        let text = self.config.label_in(&io::read_to_string(member)?)?;
        match (&self.classes, text.trim().parse()) {
            (None, _) => self.labels.read_plain(&text, nth).map(StoredTarget::Label),
            (Some(classes), Ok(number)) => classes.class_of(number).map(StoredTarget::Class),
            _ => bail!("`{}` is not the number of one of the `classes`", excerpt(&text)),
        }
    }

    fn add(&mut self, mut sample: Entry) -> Result<()> {
        let key = &sample.key;
        let check = |expected: &mut Option<bool>, has_it: bool, what: &str, extension: &str| {
            if *expected.get_or_insert(has_it) == has_it {
                return Ok(());
            }
            ensure!(has_it, "{key} has no {what} (.{extension})");
            bail!("{key} has a {what}, and earlier samples have none (.{extension})")
        };
        for (part, member) in self.parts.iter_mut().zip(&sample.members) {
            match &part.extension {
                Some(extension) => {
                    check(&mut part.is_present, member.is_some(), "file", extension)?
                }
                None if member.is_none() => bail!("{key} has no image"),
                None => {}
            }
        }
        check(&mut self.is_labelled, sample.answer.is_some(), "label", &self.config.label())?;
        sample.members.retain(Option::is_some);
        self.entries.push(&mut self.writer, &sample)
    }
}
