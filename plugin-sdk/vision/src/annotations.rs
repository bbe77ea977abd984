//! A dataset's objects as the fields of its samples, and the revision that hides their classes.

use std::collections::BTreeSet;

use trainer_sdk::prelude::*;

use crate::boxes::{BOXES, CROWDS, FRAME, LABELS, Move, OBJECT_IDS, TRUTHS};

/// An object in an image as it is stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Annotation {
    /// Left, top, right and bottom.
    pub corners: [f32; 4],
    pub class: i64,
    pub is_crowd: bool,
    pub area: f32,
}

/// What [`Revealed::sample`] gives.
pub fn fields(classes: &[String]) -> Vec<Field> {
    vec![
        Field::varying(BOXES, DType::Float32, &[None, Some(4)]),
        Field::varying(LABELS, DType::Int64, &[None]).of_classes(classes.into()),
        Field::varying(CROWDS, DType::Uint8, &[None]),
        Field { padding: -1.0, ..Field::varying(OBJECT_IDS, DType::Int64, &[None]) },
        Field { padding: -1.0, ..Field::varying(TRUTHS, DType::Float32, &[None, Some(7)]) },
        Field::tensor(FRAME, DType::Float32, &[4]),
    ]
}

/// A sampler sends this as JSON. Other objects keep their boxes, and have [`Field::NO_CLASS`].
#[derive(Serialize, Deserialize)]
pub struct ObjectMask {
    /// The sample of each object that shows its class.
    pub labelled: Vec<u64>,
    /// Its id within that sample.
    pub objects: Vec<i64>,
}

impl ObjectMask {
    pub fn request(&self) -> Result<Request> {
        Ok(Request::Revise(serde_json::to_vec(self)?))
    }
}

/// The objects that show their class: all, until an [`ObjectMask`] comes.
#[derive(Default)]
pub struct Revealed(Option<BTreeSet<(u64, i64)>>);

impl Revealed {
    pub fn revise(&mut self, revision: &[u8]) -> Result<()> {
        let ObjectMask { labelled, objects } = serde_json::from_slice(revision)
            .map_err(|error| Error::from(error).at("the sampler's revision"))?;
        ensure!(
            labelled.len() == objects.len(),
            "the sampler's revision has {} samples for {} objects",
            labelled.len(),
            objects.len()
        );
        self.0 = Some(labelled.into_iter().zip(objects).collect());
        Ok(())
    }

    /// The [`fields`] of the sample of that index. A hidden class is in none of them.
    pub fn sample(&self, index: u64, mut objects: Vec<Annotation>) -> Result<Sample> {
        let id = |(object, nth): (&Annotation, i64)| if object.is_crowd { -1 } else { nth };
        let ids: Vec<_> = objects.iter().zip(0..).map(id).collect();
        for (object, &id) in objects.iter_mut().zip(&ids) {
            if self.0.as_ref().is_some_and(|shown| !shown.contains(&(index, id))) {
                object.class = Field::NO_CLASS;
            }
        }
        let boxes = objects.iter().flat_map(|it| it.corners);
        let truths = objects.iter().flat_map(|it| {
            it.corners.into_iter().chain([it.class as f32, it.is_crowd.into(), it.area])
        });
        Ok(Sample::default()
            .with(BOXES, Tensor::new([objects.len(), 4], boxes.collect())?)
            .with(LABELS, Tensor::vector(objects.iter().map(|it| it.class).collect()))
            .with(CROWDS, Tensor::vector(objects.iter().map(|it| u8::from(it.is_crowd)).collect()))
            .with(OBJECT_IDS, Tensor::vector(ids))
            .with(TRUTHS, Tensor::new([objects.len(), 7], truths.collect())?)
            .with(FRAME, Move::NONE.to_tensor()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_class_changes_no_field() -> Result<()> {
        let object = |class| Annotation { corners: [1.0; 4], class, is_crowd: false, area: 0.0 };
        let mut revealed = Revealed::default();
        let both = |revealed: &Revealed| {
            [0, 5].map(|class| revealed.sample(7, vec![object(class), object(2)]).unwrap())
        };
        let [one, other] = both(&revealed);
        assert_ne!(one, other);

        revealed.revise(br#"{"labelled": [7, 8], "objects": [1, 0]}"#)?;
        let [one, other] = both(&revealed);
        assert_eq!(one, other);
        assert_eq!(one.tensor(LABELS)?.values::<i64>()?, [Field::NO_CLASS, 2]);
        Ok(())
    }
}
