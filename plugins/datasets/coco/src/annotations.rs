//! COCO's JSON, read as a stream: outlines, which are most of a file, are never held.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::io::BufReader;

use trainer_data::excerpt;
use trainer_data::labels::{MAX_CLASSES, composed, trained};
use trainer_data::text::Text;
use trainer_sdk::prelude::*;
use trainer_vision::annotations::Annotation as Object;
use trainer_vision::boxes::LABELS;

use crate::units::{Units, Written};
use crate::{Config, Scene};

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

/// A whole number, which some tools write as a float, as text or as a boolean; or else a name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "serde_json::Value")]
enum Id {
    Number(i64),
    Name(Box<str>),
}

impl Id {
    fn number(&self) -> Option<i64> {
        if let Self::Number(number) = *self { Some(number) } else { None }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => write!(f, "`{}`", excerpt(name)),
        }
    }
}

impl TryFrom<serde_json::Value> for Id {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let whole = value
            .as_i64()
            .or_else(|| value.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64));
        let whole = whole
            .or_else(|| value.as_str()?.trim().parse().ok())
            .or(value.as_bool().map(i64::from));
        let id = whole.map(Self::Number).or_else(|| Some(Self::Name(value.as_str()?.into())));
        id.ok_or_else(|| format!("{} is not a whole number or text", excerpt(&value.to_string())))
    }
}

pub struct Annotations {
    /// Each with its file's name, in the order of their ids.
    pub scenes: Vec<(String, Scene)>,
    pub classes: Vec<String>,
    pub category_ids: Vec<i64>,
}

impl Annotations {
    pub fn read(path: &str, config: &Config, role: &Role) -> Result<Self> {
        let text = Text::open(path, &config.encoding)?;
        let Document { images, annotations, mut categories } =
            serde_json::from_reader(BufReader::new(text))?;
        ensure!(!annotations.is_empty() || role.mode == Mode::Predict, "it has no annotations");
        if let (Some(last), None) = (config.last_category_id, trained(role, LABELS)) {
            fill_gaps(&mut categories, last)?;
        }
        categories.sort_by(|one, other| one.id.cmp(&other.id));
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
        for Category { id, name } in &categories {
            // Of two categories with one name, each takes a class of its own.
            let class = free.get_mut(name).and_then(Vec::pop);
            class.inspect(|&class| category_ids[class] = id.number().unwrap_or(-1));
            ensure!(
                class_of.insert(id, (class, name)).is_none(),
                "two categories have the id {id}"
            );
        }
        let mut scenes = BTreeMap::new();
        let are_numbered = images.iter().all(|image| image.id.number().is_some());
        for (Image { id, file_name, height, width }, place) in images.into_iter().zip(0..) {
            let size = height.zip(width).map(|(height, width)| [height as usize, width as usize]);
            let scene = Scene {
                id: id.number().filter(|_| are_numbered).unwrap_or(place),
                size: size.filter(|size| !size.contains(&0)),
                objects: Vec::new(),
            };
            let is_new = scenes.insert(id.clone(), (file_name, scene)).is_none();
            ensure!(is_new, "two images have the id {id}");
        }
        ensure!(!scenes.is_empty(), "it has no images");
        let written = |&Annotation { ref image_id, bbox, area, .. }: &Annotation| Written {
            bbox,
            area,
            size: scenes.get(image_id).and_then(|(_, scene)| scene.size),
        };
        let written: Vec<_> = annotations.iter().map(written).collect();
        let units = Units::settle(config.box_format, config.relative, &written)?;
        for (nth, (annotation, written)) in annotations.into_iter().zip(&written).enumerate() {
            let added = annotation.add_to(&mut scenes, &class_of, written, units);
            added.map_err(|error| error.at(format_args!("annotations[{nth}]")))?;
        }
        Ok(Self { scenes: scenes.into_values().collect(), classes, category_ids })
    }
}

/// Adds a category for each id up to `last` that has none.
fn fill_gaps(categories: &mut Vec<Category>, last: usize) -> Result<()> {
    const KEY: &str = "last_category_id";
    ensure!((1..=MAX_CLASSES).contains(&last), key = KEY, "it must be 1 to {MAX_CLASSES}");
    let mut unused = BTreeSet::from_iter(1..=last as i64);
    for Category { id, .. } in &*categories {
        let Some(id) = id.number().filter(|id| (1..=last as i64).contains(id)) else {
            bail!(key = KEY, "a category has the id {id}, which is not 1 to {last}")
        };
        unused.remove(&id);
    }
    let named = |id| Category { id: Id::Number(id), name: format!("category {id}") };
    categories.extend(unused.into_iter().map(named));
    Ok(())
}

impl Annotation {
    fn add_to(
        self,
        scenes: &mut BTreeMap<Id, (String, Scene)>,
        class_of: &HashMap<&Id, (Option<usize>, &String)>,
        written: &Written,
        units: Units,
    ) -> Result<()> {
        let Self { image_id: image, category_id: category, bbox, iscrowd, .. } = self;
        let Some((_, scene)) = scenes.get_mut(&image) else { bail!("there is no image {image}") };
        let class = match class_of.get(&category) {
            Some((Some(class), _)) => *class as i64,
            Some((None, name)) => bail!("the training set has no class `{}`", excerpt(name)),
            None => bail!("there is no category {category}"),
        };
        let [left, top, width, height] = units.convert(written)?;
        let corners = [left, top, left + width, top + height].map(|it| it as f32);
        let is_box = width >= 0.0 && height >= 0.0 && corners.iter().all(|it| it.is_finite());
        ensure!(is_box, "{bbox:?} is not a box's left, top, width and height");
        let Some(crowd) = iscrowd.map_or(Some(0), |it| it.number()) else {
            bail!("`iscrowd` is not 0 or 1")
        };
        let area = units.area(written).unwrap_or(width * height) as f32;
        scene.objects.push(Object { corners, class, is_crowd: crowd != 0, area });
        Ok(())
    }
}
