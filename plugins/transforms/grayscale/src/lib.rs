//! Takes the colour out of an image, which keeps its number of channels.

use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::{FieldTransform, OnFields};
use trainer_vision::{colour, geometry};

struct Grayscale;

impl FieldTransform for Grayscale {
    type Config = ();
    const BY_FRAME: bool = true;
    const PROBABILITY: Option<f32> = Some(1.0);

    fn open((): (), field: &mut Field) -> Result<Self> {
        geometry::check_picture(field).map(|()| Self)
    }

    fn apply(&self, image: &mut Tensor, _random: &mut Random) -> Result<Option<Move>> {
        let channels = image.shape[0];
        image.elements = match image.values::<u8>() {
            Ok(bytes) => Element::wrap(colour::grey(bytes, channels).repeat(channels)),
            Err(_) => {
                Element::wrap(colour::grey::<f32>(image.values()?, channels).repeat(channels))
            }
        };
        Ok(None)
    }
}

transform!(OnFields<Grayscale>);
