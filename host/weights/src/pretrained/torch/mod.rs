//! Files that `torch.save` wrote: a pickle, and the storages that its tensors are views of.

mod archive;
mod keys;
mod legacy;
mod objects;
mod pickle;

use trainer_base::limits::{PICKLE_BYTES, PICKLE_OPERATIONS, WEIGHT_NAME_BYTES, WEIGHT_NAMES};
use trainer_graph::Slot;

use self::archive::Archive;
use self::keys::Place;
use self::pickle::{Flaw, Id, Pickle};
use super::reader::Reader;
use super::stored::{Span, Stored, Tensors, View};
use super::{Contents, Pretrained, Rejection, formats};

const SAVE_AGAIN: &str = "Save it again: torch.save(torch.load(OLD, \"cpu\"), NEW)";

/// `None` if the file, which begins with `start`, is not PyTorch's.
pub(super) fn read(
    file: &Reader,
    start: &[u8],
    setting: &Pretrained,
    wanted: &[Slot],
) -> Result<Option<Contents>, Rejection> {
    if legacy::is_legacy(start) {
        let bytes = legacy::read_pickles(file)?;
        let mut pickle = Pickle::new(&bytes);
        let (top, keys) = legacy::load(&mut pickle)?;
        let storages = legacy::Storages::new(file, &pickle, keys)?;
        return contents(&pickle, top, setting, wanted, |key| storages.locate(key)).map(Some);
    }
    let Some(archive) = open_archive(file, start)? else { return Ok(None) };
    let bytes = archive.read("data.pkl", PICKLE_BYTES)?;
    let mut pickle = Pickle::new(&bytes);
    let top = pickle.load()?;
    let locate = |key: &str| archive.locate(&format!("data/{key}"));
    contents(&pickle, top, setting, wanted, locate).map(Some)
}

fn open_archive<'a>(file: &'a Reader, start: &[u8]) -> Result<Option<Archive<'a>>, Rejection> {
    let Some(first) = formats::first_zip_entry(start) else { return Ok(None) };
    let archive = match Archive::open(file) {
        Err(_) if !first.ends_with(b"/data.pkl") => return Ok(None),
        opened => opened?,
    };
    let (why, advice) = if archive.has("constants.pkl") {
        (
            "it is a TorchScript archive",
            "Save its weights in the PyTorch that made it: \
             torch.save(torch.jit.load(OLD, \"cpu\").state_dict(), NEW)",
        )
    } else if archive.has("archive_format") {
        (
            "it is a torch.export archive",
            "Save its weights alone: torch.save(torch.export.load(OLD).state_dict, NEW)",
        )
    } else if archive.has("byteorder") && archive.read("byteorder", 64)? != b"little" {
        ("it was saved on a big-endian machine", SAVE_AGAIN)
    } else {
        return Ok(archive.has("data.pkl").then_some(archive));
    };
    Err(Rejection::new(why).with_lines([advice.to_owned()]))
}

fn contents(
    pickle: &Pickle,
    top: Id,
    setting: &Pretrained,
    wanted: &[Slot],
    locate: impl Fn(&str) -> Result<Span, Rejection>,
) -> Result<Contents, Rejection> {
    let advice = |tried| keys::advice(pickle, top, tried, setting, wanted);
    let mut place = Place::top(top);
    if let Some(key) = setting.key.as_ref().filter(|_| !pickle.is_module(top)) {
        let absent = || Rejection::new(format_args!("it has no key `{key}`"));
        place = place.follow(pickle, key).ok_or_else(|| absent().with_lines(advice(None)))?;
    }
    let title = place.title();
    if pickle.is_module(place.id) {
        let why = format!("{title} is a whole pickled nn.Module, not a state_dict");
        return Err(Rejection::new(why).with_lines(place.unpickling()));
    }
    let Some(entries) = pickle.entries(place.id) else {
        let why = format!("{title} is {}, not a state_dict", pickle.describe(place.id));
        return Err(Rejection::new(why).with_lines(advice(None)));
    };
    if entries.len() > WEIGHT_NAMES {
        return Err(Rejection::new(format_args!("{title} has over {WEIGHT_NAMES} names")));
    }
    let mut tensors = Tensors::new();
    for entry in entries {
        let Some((name, id)) = entry else {
            let why =
                format!("{title} has a key that is no name of up to {WEIGHT_NAME_BYTES} bytes");
            return Err(Rejection::new(why).with_lines(advice(Some(place.id))));
        };
        let name = name.to_string();
        let stored = stored(pickle, id, &name, &locate)?;
        tensors.insert(name, stored);
    }
    let elsewhere = advice(Some(place.id));
    if tensors.values().all(|stored| stored.view.is_err()) {
        let first = tensors.iter().find_map(|(name, it)| Some((name, it.view.as_ref().err()?)));
        let example = first.filter(|_| elsewhere.is_empty());
        let example = example.map(|(name, what)| format!("`{name}`, for one, is {what}."));
        let why = format!("{title} holds no tensors");
        return Err(Rejection::new(why).with_lines(example).with_lines(elsewhere));
    }
    Ok(Contents { tensors, elsewhere })
}

fn stored(
    pickle: &Pickle,
    id: Id,
    name: &str,
    locate: impl Fn(&str) -> Result<Span, Rejection>,
) -> Result<Stored, Rejection> {
    let Some(tensor) = pickle.tensor(id) else {
        let view = Err(pickle.describe(id));
        return Ok(Stored { dtype: String::new(), shape: Vec::new(), view });
    };
    let storage = locate(tensor.storage)?;
    if !tensor.lies_within(storage.length) {
        return Err(Rejection::damaged(format_args!("`{name}` reaches past its storage")));
    }
    let view = Ok(View { storage, offset: tensor.offset, strides: tensor.strides });
    Ok(Stored { dtype: tensor.dtype.to_owned(), shape: tensor.shape, view })
}

impl From<Flaw> for Rejection {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::CutShort => Self::cut_short("its pickle has no end"),
            Flaw::TooLong => {
                Self::new(format_args!("its pickle has over {PICKLE_OPERATIONS} operations"))
            }
            Flaw::Broken(at) => Self::damaged(format_args!(
                "byte {at} of its pickle is invalid in protocols 2 to 5"
            )),
        }
    }
}
