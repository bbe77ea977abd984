use png::{BitDepth, ColorType};
use trainer_data::testing::{lay_out, names_in};
use trainer_sdk::testing::{json, open_dataset, prediction, training};

use super::*;
use crate::stored::Stored;

fn png(width: usize, kind: ColorType, depth: BitDepth, rows: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width as u32, rows.len() as u32);
    encoder.set_color(kind);
    encoder.set_depth(depth);
    if kind == ColorType::Indexed {
        encoder.set_palette(vec![200; 3 << depth as usize]);
    }
    encoder.write_header().unwrap().write_image_data(&rows.concat()).unwrap();
    bytes
}

fn grey(row: &[u8]) -> Vec<u8> {
    png(row.len(), ColorType::Grayscale, BitDepth::Eight, &[row.to_vec()])
}

fn folder(files: &[(&str, &[u8])]) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    let files: Vec<_> = files.iter().map(|&(name, row)| (name, grey(row))).collect();
    lay_out(folder.path(), &files).map(|()| folder)
}

#[test]
fn values_are_as_stored_at_any_depth() -> Result<()> {
    use BitDepth::{Eight, Four, One, Sixteen, Two};
    for (kind, depth, row, expected) in [
        (ColorType::Indexed, One, vec![0b1010_0000], [1, 0, 1]),
        (ColorType::Indexed, Two, vec![0b1100_1000], [3, 0, 2]),
        (ColorType::Indexed, Four, vec![0xf0, 0x70], [15, 0, 7]),
        (ColorType::Indexed, Eight, vec![255, 0, 20], [255, 0, 20]),
        (ColorType::Grayscale, Sixteen, vec![1, 2, 0, 0, 0, 3], [258, 0, 3]),
        (ColorType::GrayscaleAlpha, Eight, vec![4, 255, 0, 9, 2, 0], [4, 0, 2]),
    ] {
        let mask = Stored::values(&png(3, kind, depth, &[row.clone(), row]))?;
        assert_eq!((mask.size, mask.pixels), ([2, 3], expected.repeat(2)));
    }
    Ok(())
}

#[test]
fn a_damaged_mask_is_an_error_or_has_its_size() -> Result<()> {
    let mut gif = Vec::new();
    let frame = gif::Frame::from_indexed_pixels(4, 2, [0, 1, 1, 0, 1, 1, 0, 0], None);
    gif::Encoder::new(&mut gif, 4, 2, &[0, 0, 0, 255, 255, 255])?.write_frame(&frame)?;
    assert_eq!(Stored::values(&gif)?.pixels, [0, 1, 1, 0, 1, 1, 0, 0]);
    for clean in [gif, grey(&[1, 2, 3])] {
        for seed in 0..500 {
            let (mut random, mut bytes) = (Key(seed).stream(), clean.clone());
            bytes[random.below(clean.len() as u64) as usize] = random.below(256) as u8;
            if let Ok(Stored { size, pixels }) = Stored::values(&bytes) {
                assert_eq!(pixels.len(), size[0] * size[1]);
            }
        }
    }
    Ok(())
}

#[test]
fn white_is_a_class_only_where_masks_have_nothing_else() -> Result<()> {
    for (other, expected) in [(0, [0, 1]), (1, [0, Field::NO_CLASS])] {
        let folder = folder(&[
            ("images/a.png", &[9, 9]),
            ("images/b.png", &[9, 9]),
            ("masks/a.png", &[0, 255]),
            ("masks/b.png", &[0, other]),
        ])?;
        for classes in [None, Some(["sea", "land"])] {
            let table = json!({"path": folder.path(), "classes": classes});
            let set: ImageMasks = open_dataset(&table, &training())?;
            assert_eq!(set.describe()?.field("target")?.classes.len(), 2);
            let sample = set.peek(0, &["target".into()])?;
            assert_eq!(sample.tensor("target")?.values::<i64>()?, expected);
        }
    }
    Ok(())
}

#[test]
fn prediction_takes_images_alone_whatever_the_other_keys_name() -> Result<()> {
    let folder = folder(&[("pics/b.png", &[1]), ("pics/a.png", &[1]), ("gt/a.png", &[1])])?;
    for (path, expected) in
        [("", &["a.png", "b.png"][..]), ("pics", &["a.png", "b.png"]), ("pics/b.png", &["b.png"])]
    {
        let path = folder.path().join(path);
        let table = json!({"path": path, "images": "pics", "masks": "gt", "list": "val.txt"});
        let set: ImageMasks = open_dataset(&table, &prediction(Description::default()))?;
        assert!(set.describe()?.field("target").is_err());
        assert_eq!(names_in(&folder.path().join("pics"), &set)?, expected);
    }
    Ok(())
}
