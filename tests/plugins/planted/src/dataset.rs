//! Samples made from the seed, of the sorts that show the other kinds' mistakes.

use trainer_sdk::prelude::*;

use self::Mistake::*;

const CLASSES: u64 = 4;
const WORDS: u64 = 12;
/// The height and width of an image.
const SIDE: usize = 16;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mistake {
    /// An empty cell of row 413 becomes NaN.
    NanInOneRow,
    /// Row 3,217 cannot be parsed.
    UnreadableRow,
    /// The generator is seeded without the index, so all samples are the same.
    IgnoresIndex,
    /// The label is read from the wrong column, which is 0 throughout.
    ConstantLabel,
    /// Samples to predict are described with a `target` that they lack.
    PromisesLabels,
    /// The targets of a sequence are padded with class 0, not -100.
    PadsTargetsWithZero,
    /// Boxes are COCO's `[x, y, width, height]`, not corners.
    BoxesAsXywh,
    /// Boxes are YOLO's fractions of the image, not pixels.
    BoxesAsFractions,
    /// The crowd box of image 150 is dropped, and its label is kept.
    LabelWithoutBox,
    /// One pixel of mask 271 is VOC's void, 255.
    VoidInOneMask,
    /// A mask is `[width, height]`, as PIL gives sizes.
    MaskWidthFirst,
    /// Only training divides by 255.
    EvaluationNotScaled,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Sort {
    /// Eight features, and a class.
    Vectors,
    /// Three to nine tokens, and a class.
    Sentences,
    /// Three to nine tokens, and a class for each.
    Tokens,
    /// An image of a rectangle, with its class, box and label.
    Boxes,
    /// An image of a rectangle, and a class for each pixel.
    Masks,
    /// As `Masks`, but only the upper half.
    Strips,
}

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    mistake: Option<Mistake>,
    sort: Sort,
    /// The number of samples.
    length: u64,
    /// The index of an image that is black throughout.
    blank: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        Self { mistake: None, sort: Sort::Vectors, length: 67, blank: None }
    }
}

pub struct Generated {
    config: Config,
    key: Key,
    mode: Mode,
}

impl Dataset for Generated {
    type Config = Config;

    fn open(config: Config, role: &Role) -> Result<Self> {
        ensure!(config.length > 0, key = "length", "it must be at least 1");
        Ok(Self { config, key: role.key, mode: role.mode })
    }

    fn describe(&self) -> Result<Description> {
        let names = |count: u64| (0..count).map(|it| it.to_string()).collect::<Vec<_>>();
        let row =
            |name, count| Field::varying(name, DType::Int64, &[None]).of_classes(names(count));
        let words = Field { padding: 0.0, ..row("input", WORDS) };
        let image = Field::tensor("input", DType::Float32, &[3, SIDE, SIDE]);
        let class = Field::class("target", names(CLASSES));
        let mut fields = match self.config.sort {
            Sort::Vectors => vec![Field::tensor("input", DType::Float32, &[8]), class],
            Sort::Sentences => vec![words, class],
            Sort::Tokens if self.makes(PadsTargetsWithZero) => {
                vec![words, Field { padding: 0.0, ..row("target", CLASSES) }]
            }
            Sort::Tokens => vec![words, row("target", CLASSES)],
            Sort::Boxes => {
                let boxes = Field::varying("boxes", DType::Float32, &[None, Some(4)]);
                vec![image, class, boxes, row("labels", CLASSES)]
            }
            Sort::Masks => vec![image, Field { shape: vec![Some(SIDE); 2], ..class }],
            Sort::Strips => {
                let image = Field::tensor("input", DType::Float32, &[3, SIDE / 2, SIDE]);
                vec![image, Field { shape: vec![None; 2], ..row("target", CLASSES) }]
            }
        };
        if self.mode == Mode::Predict && !self.makes(PromisesLabels) {
            fields.truncate(1);
        }
        Ok(Description { length: self.config.length, fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        ensure!(index < self.config.length, "there is no sample {index}");
        ensure!(!self.makes(UnreadableRow) || index != 3217, "`n/a` is not a number");
        let random = &mut self.key.at(if self.makes(IgnoresIndex) { 0 } else { index }).stream();
        let mut sample = match self.config.sort {
            Sort::Vectors => self.vector(index, random),
            Sort::Sentences | Sort::Tokens => self.sequence(random),
            Sort::Boxes | Sort::Masks => self.image(index, random)?,
            Sort::Strips => self.strip(&self.image(index, random)?)?,
        };
        if self.mode == Mode::Predict {
            sample.tensors.truncate(1);
        }
        Ok(sample)
    }
}

impl Generated {
    fn makes(&self, mistake: Mistake) -> bool {
        self.config.mistake == Some(mistake)
    }

    fn vector(&self, index: u64, random: &mut Random) -> Sample {
        let class = random.below(CLASSES);
        let mut features: Vec<_> =
            (0..8).map(|at| f32::from(at == class) + 0.5 * random.normal()).collect();
        if self.makes(NanInOneRow) && index == 413 {
            features[5] = f32::NAN;
        }
        if self.makes(EvaluationNotScaled) && self.mode != Mode::Train {
            features.iter_mut().for_each(|feature| *feature *= 255.0);
        }
        let target = Tensor::scalar(if self.makes(ConstantLabel) { 0 } else { class as i64 });
        Sample::default().with("input", Tensor::vector(features)).with("target", target)
    }

    fn sequence(&self, random: &mut Random) -> Sample {
        let length = 3 + random.below(7);
        let words: Vec<_> = (0..length).map(|_| 1 + random.below(WORDS - 1) as i64).collect();
        let tags: Vec<_> = words.iter().map(|word| word % CLASSES as i64).collect();
        let target = match self.config.sort {
            Sort::Tokens => Tensor::vector(tags),
            _ => Tensor::scalar(tags[0]),
        };
        Sample::default().with("input", Tensor::vector(words)).with("target", target)
    }

    fn strip(&self, whole: &Sample) -> Result<Sample> {
        let (half, pixels) = (SIDE * SIDE / 2, whole.tensor("input")?.values::<f32>()?);
        let pixels = pixels.chunks(half).step_by(2).flatten().copied().collect();
        let shape = if self.makes(MaskWidthFirst) { [SIDE, SIDE / 2] } else { [SIDE / 2, SIDE] };
        let mask = Tensor::new(shape, whole.tensor("target")?.values::<i64>()?[..half].into())?;
        let sample = Sample::default().with("input", Tensor::new([3, SIDE / 2, SIDE], pixels)?);
        Ok(sample.with("target", mask))
    }

    fn image(&self, index: u64, random: &mut Random) -> Result<Sample> {
        let class = 1 + random.below(CLASSES - 1) as i64;
        let [left, top] = [(); 2].map(|()| random.below(9) as usize);
        let [right, bottom] = [left, top].map(|start| start + 4 + random.below(5) as usize);
        let is_inside =
            |at| (left..right).contains(&(at % SIDE)) && (top..bottom).contains(&(at / SIDE));
        let mut mask: Vec<_> =
            (0..SIDE * SIDE).map(|at| if is_inside(at) { class } else { 0 }).collect();

        // Each class is bright in its own channel.
        let light = f32::from(self.config.blank != Some(index));
        let bright = (1..=3).flat_map(|channel| mask.iter().map(move |&class| class == channel));
        let pixels = bright.map(|it| light * (0.8 * f32::from(it) + 0.2 * random.uniform()));
        let input = Tensor::new([3, SIDE, SIDE], pixels.collect())?;
        let sample = Sample::default().with("input", input);
        if self.config.sort != Sort::Boxes {
            if self.makes(VoidInOneMask) && index == 271 {
                mask[top * SIDE + left] = 255;
            }
            return Ok(sample.with("target", Tensor::new([SIDE, SIDE], mask)?));
        }

        let corners = match self.config.mistake {
            Some(BoxesAsXywh) => [left, top, right - left, bottom - top],
            _ => [left, top, right, bottom],
        };
        let unit = if self.makes(BoxesAsFractions) { SIDE as f32 } else { 1.0 };
        let boxes = Tensor::new([1, 4], corners.map(|it| it as f32 / unit).into())?;
        let labels = vec![class; 1 + usize::from(self.makes(LabelWithoutBox) && index == 150)];
        let sample = sample.with("target", Tensor::scalar(class)).with("boxes", boxes);
        Ok(sample.with("labels", Tensor::vector(labels)))
    }
}
