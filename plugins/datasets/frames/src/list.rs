//! A line of a list: a key frame, as in `trainlist.txt`, or a video, as in `splitfiles/trainlist01.txt`.

use trainer_data::folders::has_extension;
use trainer_data::labels::composed;
use trainer_data::{excerpt, pictures};
use trainer_sdk::prelude::*;

use crate::layout::number_of;

pub struct Entry {
    /// `CLASS/VIDEO`, with composed accents.
    pub video: String,
    /// `None` for all of them.
    pub frame: Option<u32>,
    /// The line names a file of labels, which must then be there.
    pub has_labels: bool,
}

impl Entry {
    /// What comes before the class, such as `labels/` or a folder of another machine, is passed
    /// over.
    pub fn parse(line: &str) -> Result<Self> {
        let mut parts: Vec<_> = line.split(['/', '\\']).filter(|part| !part.is_empty()).collect();
        let is_label = |name: &str| has_extension(name, &["txt"]);
        let file = parts.pop_if(|it| is_label(it) || has_extension(it, &pictures::EXTENSIONS));
        match (&parts[..], file.map(number_of)) {
            ([.., class, video], frame @ (None | Some(Some(_)))) => Ok(Self {
                video: composed(&format!("{class}/{video}")),
                frame: frame.flatten(),
                has_labels: file.is_some_and(is_label),
            }),
            _ => bail!(
                "`{}` is neither a key frame, as in labels/CLASS/VIDEO/00001.txt, nor a video, as \
                 in CLASS/VIDEO",
                excerpt(line)
            ),
        }
    }
}
