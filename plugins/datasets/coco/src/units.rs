//! What the four numbers of a `bbox` are. COCO's own are left, top, width and height, in pixels, but
//! converters write others under the same key.

use trainer_sdk::prelude::*;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BoxFormat {
    Xywh,
    Xyxy,
    Cxcywh,
}

/// A box as the file has it, with what else the file says of it.
pub struct Written {
    pub bbox: [f64; 4],
    pub area: Option<f64>,
    /// The image's height and width.
    pub size: Option<[usize; 2]>,
}

#[derive(Clone, Copy)]
pub struct Units {
    format: BoxFormat,
    is_relative: bool,
}

/// Boxes may overhang their image by this many pixels, from rounding.
const SLACK: f64 = 1.0;

impl Units {
    /// What the config does not say is COCO's own, unless the boxes speak against that.
    pub fn settle(
        format: Option<BoxFormat>,
        relative: Option<bool>,
        all: &[Written],
    ) -> Result<Self> {
        let is_share = |it: &Written| it.bbox.iter().all(|number| number.abs() <= 1.5);
        let has_fraction = |it: &Written| it.bbox.iter().any(|number| number.fract() != 0.0);
        ensure!(
            relative.is_some() || !(all.iter().all(is_share) && all.iter().any(has_fraction)),
            "no box reaches past its image's first pixels, so they seem to be relative to its size; \
             set relative = true, with box_format = \"xywh\", \"xyxy\" or, as YOLO has them, \"cxcywh\""
        );
        let is_relative = relative.unwrap_or(false);
        ensure!(
            format.is_some() || !is_relative,
            key = "relative",
            "relative boxes come in several formats; set box_format = \"xywh\", \"xyxy\" or \"cxcywh\""
        );
        ensure!(
            format.is_some() || !look_like_corners(all),
            "its boxes seem to be corners, and not COCO's left, top, width and height; set \
             box_format = \"xyxy\" if they are, or box_format = \"xywh\" if not"
        );
        Ok(Self { format: format.unwrap_or(BoxFormat::Xywh), is_relative })
    }

    /// Left, top, width and height, in pixels.
    pub fn convert(self, written: &Written) -> Result<[f64; 4]> {
        let [height, width] = match written.size {
            _ if !self.is_relative => [1.0; 2],
            Some(size) => size.map(|it| it as f64),
            None => bail!("its image has no `height` and `width`, which a relative box needs"),
        };
        let [x, y, a, b] = written.bbox;
        let [x, y, a, b] = [x * width, y * height, a * width, b * height];
        Ok(match self.format {
            BoxFormat::Xywh => [x, y, a, b],
            BoxFormat::Xyxy => [x, y, a - x, b - y],
            BoxFormat::Cxcywh => [x - a / 2.0, y - b / 2.0, a, b],
        })
    }

    /// The file's own, if it can be trusted to be in pixels.
    pub fn area(self, written: &Written) -> Option<f64> {
        written.area.filter(|_| !self.is_relative)
    }
}

/// Every box makes sense as corners, and a tenth of them make none as COCO's.
fn look_like_corners(all: &[Written]) -> bool {
    let overhangs = |it: &Written, right: f64, bottom: f64| {
        it.size.is_some_and(|[height, width]| {
            right > width as f64 + SLACK || bottom > height as f64 + SLACK
        })
    };
    let may_be_corners = |it: &Written| {
        let [left, top, right, bottom] = it.bbox;
        right >= left && bottom >= top && !overhangs(it, right, bottom)
    };
    let is_no_size = |it: &&Written| {
        let [x, y, a, b] = it.bbox;
        let has_area = |wanted: f64| it.area.is_some_and(|area| (area - wanted).abs() <= SLACK);
        overhangs(it, x + a, y + b) || has_area((a - x) * (b - y)) && !has_area(a * b)
    };
    all.iter().all(may_be_corners) && 10 * all.iter().filter(is_no_size).count() > all.len()
}
