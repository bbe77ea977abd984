//! The folders: `rgb-images/CLASS/VIDEO/00001.jpg`, and `labels/CLASS/VIDEO/00001.txt`.

use std::collections::BTreeMap;

use trainer_data::folders::{children, has_extension, is_litter};
use trainer_data::labels::composed;
use trainer_data::pictures::EXTENSIONS;
use trainer_sdk::prelude::*;

pub const IMAGES: &str = "rgb-images";
pub const LABELS: &str = "labels";

/// The paths of a folder's files, by their numbers.
pub type Numbered = BTreeMap<u32, String>;

pub struct Layout {
    /// The names of the classes' folders, in order.
    pub classes: Vec<String>,
    /// By `CLASS/VIDEO` with composed accents: its class's place, and that path as it is stored.
    pub videos: BTreeMap<String, (usize, String)>,
}

impl Layout {
    pub fn read(root: &str) -> Result<Self> {
        let images = files::join(root, IMAGES);
        ensure!(
            files::stat(&images).is_ok_and(|it| it.is_folder),
            key = "path",
            "{root} has no folder `{IMAGES}`; frames go in {IMAGES}/CLASS/VIDEO/00001.jpg"
        );
        let mut layout = Self { classes: Vec::new(), videos: BTreeMap::new() };
        for (place, class) in folders(&images)?.into_iter().enumerate() {
            for video in folders(&files::join(&images, &class))? {
                let stored = files::join(&class, &video);
                layout.videos.insert(composed(&stored), (place, stored));
            }
            layout.classes.push(composed(&class));
        }
        Ok(layout)
    }
}

fn folders(folder: &str) -> Result<Vec<String>> {
    let all = children(folder)?.collect::<Result<Vec<_>>>()?;
    Ok(all.into_iter().filter(|(_, found)| found.is_folder).map(|(name, _)| name).collect())
}

/// The number that a file's name ends in, as in `00070.jpg` and `frame_70.txt`.
pub fn number_of(name: &str) -> Option<u32> {
    let (stem, _) = name.rsplit_once('.')?;
    stem.rsplit(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// The files of a folder that have one of these extensions.
pub fn numbered(folder: &str, extensions: &[&str]) -> Result<Numbered> {
    let (names, mut all) = (files::entries(folder)?, Numbered::new());
    for name in names.iter().filter(|it| !is_litter(it) && has_extension(it, extensions)) {
        let path = files::join(folder, name);
        let Some(number) = number_of(name) else {
            bail!("the name of {path} does not end in a frame's number; rename or remove it")
        };
        if let Some(other) = all.insert(number, path.clone()) {
            bail!("{other} and {path} are both for frame {number}; remove one");
        }
    }
    Ok(all)
}

/// A video's frames. With one missing, clips would have another stride there.
pub fn frames(folder: &str) -> Result<Numbered> {
    let frames = numbered(folder, &EXTENSIONS)?;
    ensure!(!frames.is_empty(), "{folder} has no frames");
    for ((number, path), (next, _)) in frames.iter().zip(frames.iter().skip(1)) {
        ensure!(
            next - number == 1,
            "{path} is followed by frame {next}; a video's frames must be numbered without gaps"
        );
    }
    Ok(frames)
}
