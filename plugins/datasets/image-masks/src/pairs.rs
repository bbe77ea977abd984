//! Which mask is an image's: the one at the same place in its folder, with the same stem.

use std::collections::{HashMap, HashSet};

use trainer_data::excerpt;
use trainer_data::folders::{found_in, has_extension, walk, within};
use trainer_data::labels::composed;
use trainer_data::lines::Lines;
use trainer_data::pictures::{self, EXTENSIONS};
use trainer_data::shelf::Known;
use trainer_data::splits::Splits;
use trainer_data::text::Encoding;
use trainer_sdk::prelude::*;

use crate::Config;

const IMAGES: [&str; 3] = ["images", "JPEGImages", "imgs"];
const MASKS: [&str; 5] =
    ["masks", "SegmentationClass", "annotations/trimaps", "annotations", "labels"];
const SUFFIXES: [&str; 6] = ["", "_mask", "_seg", "_segmentation", "_label", "_gt"];
/// Of two masks with one stem, the earlier extension wins.
const MASK_EXTENSIONS: [&str; 6] = ["png", "gif", "bmp", "webp", "jpg", "jpeg"];

/// The images' folder if `path` is laid out as the training set was, and else `path` itself.
pub fn images_to_predict(Config { path, images, .. }: &Config) -> String {
    let mut names = images.as_deref().into_iter().chain(IMAGES);
    names.find_map(|name| found_in(path, name)).unwrap_or_else(|| path.clone())
}

/// Each image with its mask, in the order of the list or else of the images' names.
pub fn find(config: &Config, role: &Role) -> Result<Vec<(Known, Known)>> {
    let path = &config.path;
    ensure!(
        files::stat(path)?.is_folder,
        key = "path",
        "{path} is a file; give the folder that holds the images and the masks"
    );
    let image_folder = folder(path, "images", config.images.as_deref(), &IMAGES)?;
    let mask_folder = folder(path, "masks", config.masks.as_deref(), &MASKS)?;
    let mut images = pictures::all_at(&image_folder)?;
    if let Some(list) = &config.list {
        images = listed(&within(path, list), &config.encoding, &image_folder, &images)?;
    } else {
        let mut splits = Splits::new(config.all_splits, role);
        images.iter().for_each(|image| splits.see_sample(&image.path[image_folder.len()..]));
        splits.check(&image_folder).map_err(|error| Error::config("images", error.message))?;
    }

    let masks = masks_by_stem(&mask_folder)?;
    let suffixes = config.mask_suffix.as_deref().map_or(SUFFIXES.to_vec(), |given| vec![given]);
    let shared_stem = |image: &Known| {
        let (stem, suffix) = (stem(&image_folder, &image.path), config.image_suffix.as_deref());
        stem.strip_suffix(suffix.unwrap_or_default()).unwrap_or(&stem).to_owned()
    };
    let mask_of = |image: &Known| {
        host::progress();
        let stem = shared_stem(image);
        let mut named = suffixes.iter().filter_map(|suffix| masks.get(&format!("{stem}{suffix}")));
        named.find(|mask| mask.path != image.path)
    };
    // Where one folder holds both, a mask must not count as an image without a mask.
    let taken: HashSet<_> = images.iter().filter_map(mask_of).map(|mask| &mask.path).collect();
    images.retain(|image| !taken.contains(&image.path));

    let mut lacking = images.iter().filter(|image| mask_of(image).is_none());
    if let Some(first) = lacking.next() {
        bail!(
            "{} has no mask {}{}.png or the like (images without one: {} of {}); set `mask_suffix` \
             if masks are named otherwise, or `list` to take only some images",
            first.path,
            files::join(&mask_folder, &shared_stem(first)),
            suffixes[0],
            1 + lacking.count(),
            images.len()
        );
    }
    Ok(images.iter().filter_map(|image| Some((image.clone(), mask_of(image)?.clone()))).collect())
}

fn folder(path: &str, key: &str, given: Option<&str>, usual: &[&str]) -> Result<String> {
    let Some(given) = given else {
        return usual.iter().find_map(|name| found_in(path, name)).ok_or_else(|| {
            Error::new(format!(
                "missing field `{key}`: {path} has none of `{}`",
                usual.join("`, `")
            ))
        });
    };
    let folder = if given == "." { path.to_owned() } else { within(path, given) };
    let found = files::stat(&folder).map_err(|error| Error::config(key, error.message))?;
    ensure!(found.is_folder, key = key, "{folder} is a file, not a folder");
    Ok(folder)
}

/// A file's path within a folder, without its extension.
fn stem(folder: &str, path: &str) -> String {
    let inner = path.strip_prefix(folder).unwrap_or(path).trim_start_matches('/');
    let is_known = has_extension(inner, &EXTENSIONS) || has_extension(inner, &MASK_EXTENSIONS);
    composed(inner.rsplit_once('.').filter(|_| is_known).map_or(inner, |(stem, _)| stem))
}

fn masks_by_stem(folder: &str) -> Result<HashMap<String, Known>> {
    let rank = |path: &str| MASK_EXTENSIONS.iter().position(|it| has_extension(path, &[it]));
    let mut masks = HashMap::<_, Known>::new();
    walk(folder, &mut |path, found| {
        let (stem, own) = (stem(folder, &path), rank(&path));
        if own.is_some() && masks.get(&stem).is_none_or(|other| own < rank(&other.path)) {
            masks.insert(stem, Known::new(path, found));
        }
        Ok(())
    })?;
    ensure!(!masks.is_empty(), key = "masks", "{folder} has no PNG, GIF, BMP, WebP or JPEG mask");
    Ok(masks)
}

/// A line is a name, with or without its extension. Oxford's pets have more after it, and comments.
fn listed(list: &str, encoding: &Encoding, folder: &str, images: &[Known]) -> Result<Vec<Known>> {
    let by_stem: HashMap<_, _> = images.iter().map(|it| (stem(folder, &it.path), it)).collect();
    let mut chosen = Vec::new();
    Lines::for_each(list, encoding, |line, _| {
        let line = line.trim().replace('\\', "/");
        let first = line.split([' ', '\t', ',', ';']).next().unwrap_or_default();
        if !first.is_empty() && !first.starts_with('#') {
            let found = [&line, first].iter().find_map(|name| by_stem.get(&stem("", name)));
            let Some(&image) = found else { bail!("{folder} has no image `{}`", excerpt(first)) };
            chosen.push(image.clone());
        }
        Ok(())
    })?;
    ensure!(!chosen.is_empty(), key = "list", "{list} names no image");
    Ok(chosen)
}
