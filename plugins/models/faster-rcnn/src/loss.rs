//! torchvision's four losses, of the anchors and proposals that the model has sampled.

use trainer_sdk::prelude::*;

/// Where smooth L1 turns from quadratic to linear.
const BETA: f32 = 1.0 / 9.0;
const TERMS: [[&str; 2]; 2] =
    [["loss_objectness", "loss_rpn_box_reg"], ["loss_classifier", "loss_box_reg"]];

struct Losses;

impl GraphLoss for Losses {
    type Config = ();

    fn open((): (), data: &Description) -> Result<Self> {
        trainer_vision::boxes::classes(data).map(|_| Self)
    }

    /// Each term is a mean over a micro-batch's samples, as it is over a GPU's under DDP. With one
    /// count for the anchors and one for the proposals, the backbone would go backward twice.
    fn objective(&self) -> Objective {
        let add = |objective: Objective, name: &&str| objective.term(name, 1.0, "images");
        TERMS.as_flattened().iter().fold(Objective::new(Form::Graph), add).coupled()
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let images = graph.input("rpn.labels")?.size(0)? as f32;
        for (stage, [of_classes, of_boxes]) in ["rpn", "roi"].into_iter().zip(TERMS) {
            let input = |part| graph.input(&format!("{stage}.{part}"));
            let (logits, labels) = (input("logits")?, input("labels")?);
            let (is_taken, is_positive) = (labels.ge(0)?, labels.gt(0)?);
            let class_losses = match stage {
                "rpn" => is_positive.select((-logits)?, logits)?.softplus()?,
                _ => (-logits.log_softmax(2)?.gather(2, labels.maximum(0)?.unsqueeze(2)?)?)?
                    .squeeze(2)?,
            };
            let errors = (input("deltas")? - input("targets"))?.abs()?;
            let near = errors.minimum(BETA)?;
            let box_losses = ((near * (errors - near * 0.5))? / BETA)?.sum(&[2])?;

            let weight = (images / is_taken.float()?.sum_all()?.maximum(1.0)?)?;
            graph.output(of_classes, (is_taken.select(class_losses, 0.0)?.sum_all()? * weight)?)?;
            graph.output(of_boxes, (is_positive.select(box_losses, 0.0)?.sum_all()? * weight)?)?;
        }
        graph.output("images", graph.scalar(images)?)
    }
}

graph_loss!(Losses);
