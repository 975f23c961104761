# Writes the files in this directory. Run it here with Rscript; it needs ape, tibble and data.table.
library(ape)

tree <- read.tree(text = "(((A_a:1,B_b:1)wet:2,C_c:3)wet:1,(D_d:2.5,E_e:2.5)dry:1.5)wet;")
doubled <- tree
doubled$edge.length <- 2 * tree$edge.length
saveRDS(reorder(tree, "postorder"), "tree.rds")
saveRDS(.compressTipLabel(c(first = tree, second = doubled)), "trees.rds", compress = "xz")

# The structure of a phytools map: each branch's segments run from its root end.
painted <- tree
painted$maps <- lapply(tree$edge.length, function(length) c(wet = length))
painted$maps[[which.edge(tree, "C_c")]] <- c(wet = 1, dry = 2)
class(painted) <- c("simmap", "phylo")
saveRDS(painted, "simmap.rds")

traits <- data.frame(
  mass = c(5.5, NA, 1.25, 4, 2.5),
  count = c(3L, 1L, NA, 7L, 2L),
  size = factor(c("small", "large", NA, "small", "medium"), c("small", "medium", "large"), ordered = TRUE),
  code = factor(c(10, 2, 2, 10, 7), c(10, 2, 7)),
  author = c("Lef\u00e8vre", NA, "Smith", "Smith", "Smith"),
  flies = c(TRUE, FALSE, NA, TRUE, TRUE),
  row.names = c("E_e", "D_d", "C_c", "B_b", "A_a")
)
traits$halved <- scale(traits$mass, center = FALSE, scale = 2)
mass <- setNames(traits$mass, rownames(traits))
saveRDS(traits, "data_frame.rds")
saveRDS(mass, "vector.rds", version = 2)
saveRDS(tapply(mass, names(mass), mean), "array.rds", compress = "bzip2")
saveRDS(cbind(mass, count = traits$count), "matrix.rds", compress = FALSE)
saveRDS(rbind(mass, count = traits$count), "species_as_columns.rds")
saveRDS(tibble::tibble(id = as.character(1:5), species = names(mass), mass, items = as.list(1:5)), "tibble.rds")
saveRDS(data.table::data.table(species = names(mass), mass), "data_table.rds")
saveRDS(list(phy = tree, dat = traits), "list.rds")

diet <- setNames(c("seed", "leaf", NA, "seed", "leaf"), names(mass))
size <- setNames(traits$size, names(mass))
settings <- c(chains = 4, draws = 100)
square <- function(x) x^2
regression <- lm(mass ~ count, traits)
save(tree, traits, settings, square, regression, file = "one_of_each.RData")
save(tree, doubled, mass, diet, size, file = "several.rda")
