//! Video clips with boxes, from folders of frames as UCF101-24 has them.

mod indexer;
mod labels;
mod layout;
mod list;

use std::num::NonZeroU32;

use trainer_data::pictures::{Channels, with_input};
use trainer_data::records::Records;
use trainer_data::shelf::Shelf;
use trainer_data::text::Encoding;
use trainer_sdk::host::attributes::{self, FieldAttributes};
use trainer_sdk::prelude::*;
use trainer_vision::annotations::{self, Annotation, Revealed};
use trainer_vision::clips::{self, FRAME_NUMBER, VIDEO_ID};

const MAX_FRAMES: u32 = 1024;

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "path": "ucf24", "list": "trainlist.txt" }]))]
struct Config {
    /// The folder that holds `rgb-images`, `labels` and the list.
    path: String,
    /// The file, in that folder, that lists key frames or whole videos.
    list: String,
    /// The number of frames in a clip, up to 1,024. The last is the key frame.
    #[serde(default = "usual_frames")]
    frames: u32,
    /// The distance from one frame of a clip to the next.
    #[serde(default = "every_frame")]
    stride: NonZeroU32,
    /// The names of classes 1, 2 and so on. By default, those of the folders in `rgb-images`, in
    /// order, and each box must then have its folder's class.
    classes: Option<Vec<String>>,
    /// What a listed video with no folder in `labels` is: `skip` leaves it out, and `background`
    /// takes its frames to have no actors. Without this, such a video is refused.
    unlabelled: Option<Unlabelled>,
    /// The channels that frames are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Unlabelled {
    Skip,
    Background,
}

fn usual_frames() -> u32 {
    16
}

fn every_frame() -> NonZeroU32 {
    NonZeroU32::MIN
}

/// A sample. A video's frames are neighbours on the shelf.
#[derive(Serialize, Deserialize)]
struct KeyFrame {
    video: i64,
    number: u32,
    /// The places on the shelf of its video's first frame, and of itself.
    first: u64,
    place: u64,
    objects: Vec<Annotation>,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    shelf: Shelf,
    key_frames: Records,
    channels: Channels,
    classes: Vec<String>,
    /// The most samples from one of a video to another.
    overlap: u64,
}

struct Frames {
    config: Config,
    summary: Summary,
    revealed: Revealed,
}

impl Frames {
    /// Before a video starts, its first frame stands in.
    fn clip(&self, first: u64, last: u64) -> Result<Tensor> {
        let (Summary { shelf, channels, .. }, mut frames) = (&self.summary, Vec::<Tensor>::new());
        for back in (0..u64::from(self.config.frames)).rev() {
            let place = last.saturating_sub(back * u64::from(self.config.stride.get())).max(first);
            let file = shelf.get::<()>(place)?.0;
            let frame = channels.load(&file)?;
            if let Some(earlier) = frames.last().filter(|it| it.shape != frame.shape) {
                let [own, other] =
                    [&frame, earlier].map(|it| format!("{}×{}", it.shape[2], it.shape[1]));
                bail!("{} is {own}, and the clip's earlier frames are {other}", file.path);
            }
            frames.push(frame);
        }
        clips::stack(&frames)
    }
}

impl Dataset for Frames {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        ensure!(
            (1..=MAX_FRAMES).contains(&config.frames),
            key = "frames",
            "it must be 1 to {MAX_FRAMES}"
        );
        indexer::build(&config, role)
    }

    fn open(config: Config, _role: &Role) -> Result<Self> {
        Ok(Self { config, summary: index::summary()?, revealed: Revealed::default() })
    }

    fn describe(&self) -> Result<Description> {
        let Summary { key_frames, channels, ref classes, overlap, .. } = self.summary;
        let mut fields = vec![channels.field()];
        fields[0].shape.insert(1, Some(self.config.frames as usize));
        attributes::set_field(
            "input",
            &FieldAttributes { overlap, ..attributes::of_field("input") },
        )?;
        fields.extend(annotations::fields(classes));
        fields.extend([VIDEO_ID, FRAME_NUMBER].map(|name| Field::tensor(name, DType::Int64, &[])));
        Ok(Description { length: key_frames.length, fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        let KeyFrame { video, number, first, place, objects } =
            self.summary.key_frames.get(index)?;
        let sample = self
            .revealed
            .sample(index, objects)?
            .with(VIDEO_ID, Tensor::scalar(video))
            .with(FRAME_NUMBER, Tensor::scalar(i64::from(number)));
        with_input(sample, fields, || self.clip(first, place))
    }

    fn name(&self, index: u64) -> Result<String> {
        let KeyFrame { place, .. } = self.summary.key_frames.get(index)?;
        Ok(self.summary.shelf.get::<()>(place)?.0.path)
    }

    fn revise(&mut self, revision: &[u8]) -> Result<()> {
        self.revealed.revise(revision)
    }
}

dataset!(Frames);
