//! Scales an image: to one size, or to a shorter side or a height while it keeps its shape.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::host::images::Filter;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::geometry::{self, MAX_SIDE};
use trainer_vision::{FieldTransform, OnFields};

/// The default of `multiple`, which is an `Option` because some sizes refuse the key.
const MULTIPLE: usize = 1;

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "size": [8, 8] }]))]
struct Config {
    /// One number for the shorter side, or `[height, width]`. Give either this or `height`.
    size: Option<OneOrMany<usize>>,
    /// In place of `size`: the height, with the width in proportion.
    height: Option<usize>,
    /// Bounds the side that follows from the image's shape. With `size` the whole image shrinks;
    /// with `height` it is squeezed.
    max_size: Option<usize>,
    /// Rounds that side down to a multiple of this. Each shape of micro-batch needs a plan, so this
    /// makes fewer.
    #[schemars(extend("default" = MULTIPLE))]
    multiple: Option<usize>,
    /// How pixels are interpolated. `"bilinear"` and `"bicubic"` are antialiased.
    #[serde(default = "bilinear")]
    filter: Filter,
}

fn bilinear() -> Filter {
    Filter::Bilinear
}

#[derive(Clone, Copy)]
enum Goal {
    Exactly([usize; 2]),
    ShorterSide(usize),
    Height(usize),
}

struct Resize {
    goal: Goal,
    /// These two hold for the side that follows from the image's shape.
    longest: usize,
    multiple: usize,
    filter: Filter,
}

impl Resize {
    fn size_for(&self, [height, width]: [usize; 2]) -> [usize; 2] {
        let other = |own: usize, given: usize, side: usize| {
            let side = (own as u64 * side as u64 / given as u64).min(self.longest as u64) as usize;
            (side - side % self.multiple).max(self.multiple)
        };
        match self.goal {
            Goal::Exactly(size) => size,
            Goal::Height(side) => [side, other(width, height, side)],
            Goal::ShorterSide(side) => {
                let (short, long) = (height.min(width), height.max(width));
                // An image that is too long for `max_size` shrinks whole, as in torchvision.
                let unbounded = long as u64 * side as u64 / short as u64;
                let own =
                    (side as u64 * unbounded.min(self.longest as u64) / unbounded).max(1) as usize;
                if height <= width {
                    [own, other(long, short, side)]
                } else {
                    [other(long, short, side), own]
                }
            }
        }
    }
}

impl FieldTransform for Resize {
    type Config = Config;
    const BY_FRAME: bool = true;

    fn open(
        Config { size, height, max_size, multiple, filter }: Config,
        field: &mut Field,
    ) -> Result<Self> {
        geometry::check_picture(field)?;
        for (key, side) in [("height", height), ("max_size", max_size), ("multiple", multiple)] {
            ensure!(
                side.is_none_or(|side| (1..=MAX_SIDE).contains(&side)),
                key = key,
                "it must be 1 to {MAX_SIDE}"
            );
        }
        let goal = match (size, height) {
            (Some(size), None) if size.0.len() == 1 => Goal::ShorterSide(geometry::size(&size)?[0]),
            (Some(size), None) => Goal::Exactly(geometry::size(&size)?),
            (None, Some(height)) => Goal::Height(height),
            _ => bail!("give one of `size` and `height`"),
        };
        let is_idle = matches!(goal, Goal::Exactly(_)) && max_size.or(multiple).is_some();
        ensure!(
            !is_idle,
            key = "size",
            "with both sides given, `max_size` and `multiple` have no effect"
        );
        let (longest, multiple) = (max_size.unwrap_or(MAX_SIDE), multiple.unwrap_or(MULTIPLE));
        let least = if let Goal::ShorterSide(side) = goal { side.max(multiple) } else { multiple };
        ensure!(longest >= least, key = "max_size", "it must be at least {least}");
        let resize = Self { goal, longest, multiple, filter };
        let sides = geometry::described_sides(field)?;
        *sides = match (*sides, goal) {
            ([Some(height @ 1..), Some(width @ 1..)], _) => {
                resize.size_for([height, width]).map(Some)
            }
            (_, Goal::Exactly(size)) => size.map(Some),
            (_, Goal::Height(height)) => [Some(height), None],
            (_, Goal::ShorterSide(_)) => [None; 2],
        };
        Ok(resize)
    }

    fn apply(&self, image: &mut Tensor, _random: &mut Random) -> Result<Option<Move>> {
        let old = geometry::sides(image)?;
        let size = self.size_for(old);
        geometry::scale(image, size, self.filter).map(|()| Some(Move::resize(old, size)))
    }
}

transform!(OnFields<Resize>);
