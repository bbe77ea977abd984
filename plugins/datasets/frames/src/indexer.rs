//! Builds the index: a shelf of every video's frames, and a record for each key frame.

use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use trainer_data::folders::{found_in, parent, within};
use trainer_data::labels::trained;
use trainer_data::lines::Lines;
use trainer_data::pictures::{self, Channels};
use trainer_data::records::RecordWriter;
use trainer_data::shelf::{Known, ShelfWriter};
use trainer_sdk::prelude::*;
use trainer_vision::annotations::Annotation;
use trainer_vision::boxes;

use crate::labels::LabelReader;
use crate::layout::{self, IMAGES, LABELS, Layout, Numbered};
use crate::list::Entry;
use crate::{Config, KeyFrame, Summary, Unlabelled};

/// One whose frames are on the shelf.
struct Video {
    id: i64,
    /// Its first frame's place on the shelf, and the numbers of its first and last frames.
    first: u64,
    numbers: [u32; 2],
    /// The index of its first sample.
    first_sample: u64,
    key_frames: BTreeSet<u32>,
}

struct Indexer<'a> {
    role: &'a Role,
    writer: index::Writer,
    shelf: ShelfWriter,
    key_frames: RecordWriter,
    channels: Channels,
    videos: i64,
    overlap: u64,
}

pub fn build(config: &Config, role: &Role) -> Result<()> {
    let mut indexer = Indexer {
        role,
        writer: index::Writer::default(),
        shelf: ShelfWriter::default(),
        key_frames: RecordWriter::default(),
        channels: Channels::new(config.channels, role)?,
        videos: 0,
        overlap: 0,
    };
    let classes = if role.mode == Mode::Predict && found_in(&config.path, &config.list).is_none() {
        indexer.add_folders(&config.path)?;
        trained(role, boxes::LABELS).map(|it| it.classes.clone()).unwrap_or_default()
    } else {
        indexer.add_list(config)?
    };
    let Indexer { mut writer, shelf, key_frames, channels, overlap, .. } = indexer;
    let (shelf, key_frames) = (shelf.finish(&mut writer)?, key_frames.finish(&mut writer)?);
    writer.finish_with(&Summary { shelf, key_frames, channels, classes, overlap })
}

impl Indexer<'_> {
    /// Each folder of images is a video to predict.
    fn add_folders(&mut self, path: &str) -> Result<()> {
        ensure!(
            files::stat(path)?.is_folder,
            key = "path",
            "{path} is not a folder; save a video as numbered images first"
        );
        let images = pictures::all_at(path)?;
        for folder in BTreeSet::from_iter(images.iter().map(|image| parent(&image.path))) {
            let mut video = self.add_video(folder)?;
            let [first, last] = video.numbers;
            (first..=last).try_for_each(|it| self.add_key_frame(&mut video, it, Vec::new()))?;
        }
        Ok(())
    }

    /// Gives the classes.
    fn add_list(&mut self, config: &Config) -> Result<Vec<String>> {
        let (layout, list) = (Layout::read(&config.path)?, within(&config.path, &config.list));
        Known::find(&list).map_err(|error| Error::config("list", error.message))?;
        let reader = LabelReader::new(config, &layout.classes, self.role)?;
        let needs_labels = self.role.mode != Mode::Predict;
        let (mut opened, mut unlabelled) = (BTreeMap::new(), BTreeSet::new());
        Lines::for_each(&list, &config.encoding, |line, _| {
            if line.trim().is_empty() {
                return Ok(());
            }
            let Entry { video: name, frame, has_labels } = Entry::parse(line.trim())?;
            let Some(&(class, ref stored)) = layout.videos.get(&name) else {
                bail!("there is no folder {IMAGES}/{name}")
            };
            let folder = |part| files::join(&files::join(&config.path, part), stored);
            let (video, labels) = match opened.entry(stored) {
                Occupied(entry) => entry.into_mut(),
                Vacant(entry) => {
                    let is_unlabelled =
                        needs_labels && !has_labels && files::stat(&folder(LABELS)).is_err();
                    if is_unlabelled && config.unlabelled != Some(Unlabelled::Background) {
                        unlabelled.insert(stored);
                        return Ok(());
                    }
                    let labels = (needs_labels && !is_unlabelled)
                        .then(|| layout::numbered(&folder(LABELS), &["txt"]));
                    entry.insert((
                        self.add_video(&folder(IMAGES))?,
                        labels.transpose()?.unwrap_or_default(),
                    ))
                }
            };
            for number in video.listed(frame, labels)? {
                let file = labels.get(&number);
                ensure!(
                    file.is_some() || !has_labels || !needs_labels,
                    "{} has no file for frame {number}",
                    folder(LABELS)
                );
                let objects = file.map_or(Ok(Vec::new()), |path| reader.read(path, class))?;
                self.add_key_frame(video, number, objects)?;
            }
            Ok(())
        })?;
        ensure!(!opened.is_empty() || !unlabelled.is_empty(), key = "list", "{list} is empty");
        if let Some(first) = unlabelled.first().filter(|_| config.unlabelled.is_none()) {
            bail!(
                key = "unlabelled",
                "listed videos that have no folder in `{LABELS}`: {}, the first being {first}. To \
                 leave them out, set unlabelled = \"skip\". If they have no actions, set \
                 unlabelled = \"background\"",
                unlabelled.len()
            );
        }
        ensure!(
            !opened.is_empty(),
            key = "list",
            "{list} names no video that has a folder in `{LABELS}`"
        );
        Ok(reader.classes)
    }

    fn add_video(&mut self, folder: &str) -> Result<Video> {
        let (frames, first) = (layout::frames(folder)?, self.shelf.length());
        for path in frames.values() {
            let file = Known::find(path)?;
            let place = self.shelf.push(&mut self.writer, &file, &())?;
            self.channels.fit_file(self.role, place, &file);
            host::progress();
        }
        let numbers = [frames.keys().next(), frames.keys().last()].map(|it| *it.unwrap_or(&0));
        let (id, first_sample) = (self.videos, self.key_frames.length());
        self.videos += 1;
        Ok(Video { id, first, numbers, first_sample, key_frames: BTreeSet::new() })
    }

    fn add_key_frame(
        &mut self,
        video: &mut Video,
        number: u32,
        objects: Vec<Annotation>,
    ) -> Result<()> {
        ensure!(video.key_frames.insert(number), "frame {number} of this video is listed twice");
        self.overlap = self.overlap.max(self.key_frames.length() - video.first_sample);
        let (first, place) = (video.first, video.first + u64::from(number - video.numbers[0]));
        host::progress();
        self.key_frames
            .push(&mut self.writer, &KeyFrame { video: video.id, number, first, place, objects })
    }
}

impl Video {
    /// That frame's number, or else those of all its frames.
    fn listed(&self, frame: Option<u32>, labels: &Numbered) -> Result<RangeInclusive<u32>> {
        let [first, last] = self.numbers;
        let all = first..=last;
        if let Some(number) = frame {
            ensure!(
                all.contains(&number),
                "the video's frames are {first} to {last}, not {number}"
            );
            return Ok(number..=number);
        }
        if let Some((_, path)) = labels.iter().find(|(number, _)| !all.contains(number)) {
            bail!("{path} has no frame; the video's are {first} to {last}");
        }
        Ok(all)
    }
}
