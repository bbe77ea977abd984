//! COCO's JSON, read as a stream: outlines, which are most of a file, are never held.

use std::collections::{BTreeMap, HashMap};
use std::io::BufReader;

use encoding_rs_io::DecodeReaderBytesBuilder;
use trainer_data::excerpt;
use trainer_data::labels::{MAX_CLASSES, composed, trained};
use trainer_sdk::prelude::*;
use trainer_vision::boxes::LABELS;

use crate::Scene;

#[derive(Deserialize)]
#[serde(expecting = "an object with `images`, `annotations` and `categories`")]
struct Document {
    images: Vec<Image>,
    #[serde(default)]
    annotations: Vec<Annotation>,
    #[serde(default)]
    categories: Vec<Category>,
}

#[derive(Deserialize)]
struct Image {
    id: Id,
    file_name: String,
    height: Option<f64>,
    width: Option<f64>,
}

#[derive(Deserialize)]
struct Annotation {
    image_id: Id,
    category_id: Id,
    bbox: [f64; 4],
    area: Option<f64>,
    iscrowd: Option<Id>,
}

#[derive(Deserialize)]
struct Category {
    id: Id,
    name: String,
}

/// A whole number, which some tools write as a float, as text or as a truth value.
#[derive(Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct Id(i64);

impl TryFrom<serde_json::Value> for Id {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let whole = value
            .as_i64()
            .or_else(|| value.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64));
        let whole = whole
            .or_else(|| value.as_str()?.trim().parse().ok())
            .or(value.as_bool().map(i64::from));
        whole
            .map(Self)
            .ok_or_else(|| format!("{} is not a whole number", excerpt(&value.to_string())))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Object {
    /// Left, top, right and bottom.
    pub corners: [f32; 4],
    pub class: i64,
    pub is_crowd: bool,
    pub area: f32,
}

pub struct Annotations {
    /// Each with its file's name, in the order of their ids.
    pub scenes: Vec<(String, Scene)>,
    pub classes: Vec<String>,
    pub category_ids: Vec<i64>,
}

impl Annotations {
    pub fn read(path: &str, role: &Role) -> Result<Self> {
        let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(File::open(path)?);
        let Document { images, annotations, mut categories } =
            serde_json::from_reader(BufReader::new(text))?;
        ensure!(!annotations.is_empty() || role.mode == Mode::Predict, "it has no annotations");
        categories.sort_by_key(|category| category.id.0);
        categories.iter_mut().for_each(|category| category.name = composed(category.name.trim()));
        let own = || categories.iter().map(|category| category.name.clone()).collect();
        let classes: Vec<_> =
            trained(role, LABELS).map_or_else(own, |labels| labels.classes.clone());
        ensure!(
            (1..=MAX_CLASSES).contains(&classes.len()),
            "it must have 1 to {MAX_CLASSES} categories"
        );
        let mut free = HashMap::<_, Vec<_>>::new();
        classes
            .iter()
            .enumerate()
            .rev()
            .for_each(|(class, name)| free.entry(name).or_default().push(class));

        let (mut category_ids, mut class_of) = (vec![-1; classes.len()], HashMap::new());
        for Category { id: Id(id), name } in &categories {
            // Of two categories with one name, each takes a class of its own.
            let class = free.get_mut(name).and_then(Vec::pop);
            class.inspect(|&class| category_ids[class] = *id);
            ensure!(
                class_of.insert(*id, (class, name)).is_none(),
                "two categories have the id {id}"
            );
        }
        let mut scenes = BTreeMap::new();
        for Image { id: Id(id), file_name, height, width } in images {
            let size = height.zip(width).map(|(height, width)| [height as usize, width as usize]);
            let scene =
                Scene { id, size: size.filter(|size| !size.contains(&0)), objects: Vec::new() };
            ensure!(scenes.insert(id, (file_name, scene)).is_none(), "two images have the id {id}");
        }
        ensure!(!scenes.is_empty(), "it has no images");
        for (nth, annotation) in annotations.into_iter().enumerate() {
            let added = annotation.add_to(&mut scenes, &class_of);
            added.map_err(|error| error.at(format_args!("annotations[{nth}]")))?;
        }
        Ok(Self { scenes: scenes.into_values().collect(), classes, category_ids })
    }
}

impl Annotation {
    fn add_to(
        self,
        scenes: &mut BTreeMap<i64, (String, Scene)>,
        class_of: &HashMap<i64, (Option<usize>, &String)>,
    ) -> Result<()> {
        let Self { image_id: Id(image), category_id: Id(category), bbox, area, iscrowd } = self;
        let Some((_, scene)) = scenes.get_mut(&image) else { bail!("there is no image {image}") };
        let class = match class_of.get(&category) {
            Some((Some(class), _)) => *class as i64,
            Some((None, name)) => bail!("the training set has no class `{}`", excerpt(name)),
            None => bail!("there is no category {category}"),
        };
        let [left, top, width, height] = bbox;
        let corners = [left, top, left + width, top + height].map(|it| it as f32);
        let is_box = width >= 0.0 && height >= 0.0 && corners.iter().all(|it| it.is_finite());
        ensure!(is_box, "{bbox:?} is not a box's left, top, width and height");
        let (is_crowd, area) =
            (iscrowd.is_some_and(|it| it.0 != 0), area.unwrap_or(width * height) as f32);
        scene.objects.push(Object { corners, class, is_crowd, area });
        Ok(())
    }
}
