//! Video clips, which are `[channels, frames, height, width]` as `Conv3d` takes them.

use trainer_sdk::prelude::*;

/// Int64: which video of its set a clip is from.
pub const VIDEO_ID: &str = "video_id";
/// Int64: the number of a clip's key frame, which is its last one, and the one that has the boxes.
pub const FRAME_NUMBER: &str = "frame_number";

pub fn is_clip(field: &Field) -> bool {
    matches!(field.shape[..], [Some(1 | 3), _, _, _])
}

/// Images of one size and type, as a clip.
pub fn stack(frames: &[Tensor]) -> Result<Tensor> {
    let Some(first) = frames.first() else { bail!("a clip needs a frame") };
    let [channels, height, width] = first.shape[..] else {
        bail!("shape {:?} is not that of a frame", first.shape)
    };
    if let Some(other) = frames.iter().find(|it| it.shape != first.shape) {
        bail!("one frame is {:?}, and another {:?}", first.shape, other.shape);
    }
    let area = height * width;
    let elements = with_elements!(&first.elements, like => {
        let mut pixels = like[..0].to_vec();
        pixels.reserve_exact(frames.len() * like.len());
        for channel in 0..channels {
            for frame in frames {
                pixels.extend_from_slice(&frame.values()?[channel * area..][..area]);
            }
        }
        Element::wrap(pixels)
    });
    Ok(Tensor { shape: vec![channels, frames.len(), height, width], elements })
}

/// A clip's frames, as images.
pub fn unstack(clip: &Tensor) -> Result<Vec<Tensor>> {
    let [channels, frames @ (1..), height @ (1..), width @ (1..)] = clip.shape[..] else {
        bail!("shape {:?} is not that of a clip", clip.shape)
    };
    let frame = |nth| {
        with_elements!(&clip.elements, pixels => {
            let planes: Vec<_> = pixels.chunks(height * width).skip(nth).step_by(frames).collect();
            Tensor::new([channels, height, width], planes.concat())
        })
    };
    (0..frames).map(frame).collect()
}

/// Gives every frame the same `change`, from the same draws, and gives what it says of the last.
pub(crate) fn map_frames<T>(
    clip: &mut Tensor,
    random: &Random,
    change: impl Fn(&mut Tensor, &mut Random) -> Result<T>,
) -> Result<T> {
    let mut frames = unstack(clip)?;
    let results = frames.iter_mut().map(|frame| change(frame, &mut random.clone()));
    let last = results.collect::<Result<Vec<_>>>()?.pop();
    *clip = stack(&frames)?;
    last.ok_or_else(|| Error::new("a clip needs a frame"))
}
